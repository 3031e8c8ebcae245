"""The report page, in Chromium."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from tests.incidents.samples import NOON, deadlock, everywhere, fill, ring, stall

MARKUP = "\"'></title></pre></svg><img src=x onerror=alert(1)><script>window.ran=1</script>&amp;"
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-sync
--disable-background-networking --disable-component-update --dump-dom"""
# What a reader would see, measured by the browser.
PROBE = """<pre id="seen"></pre><script id="probe">
const all = selector => [...document.querySelectorAll(selector)];
const box = element => element.getBoundingClientRect();
const within = (inner, outer) => box(inner).left >= box(outer).left - 1
    && box(inner).right <= box(outer).right + 1 && box(inner).bottom <= box(outer).bottom + 1;
seen.textContent = JSON.stringify({
  title: document.title,
  active: all("script:not(#probe), img, link, iframe, [src], [href], [onerror]").length,
  ran: "ran" in window,
  headings: all("h3").map(e => e.textContent),
  fixes: all(".fix").map(e => e.textContent),
  graphs: all(".graph").map(e => [...e.querySelectorAll("title")].map(t => t.textContent)),
  spilled: all(".graph g text").filter(e => !within(e, e.previousSibling)).length,
  clipped: all("svg text, svg rect").filter(e => !within(e, e.closest("svg"))).length,
  smallest: Math.min(...all(".graph text").map(e => box(e).height)),
  overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
  columns: all(".timeline i").map(e => [e.dataset.kind, Math.round(box(e).height / 10)]),
});
</script>"""


@pytest.fixture
def look(tmp_path, report):
    browser = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
    if not browser:
        assert os.environ.get("CI") != "true", "CI must have Chromium on its PATH"
        pytest.skip("Chromium is not on the PATH")

    def open_page(store, width=1200):
        page = tmp_path / "report.html"
        report(store, "--html", page)
        # Without the page's policy the probe can run, and escaping has to hold by itself.
        source, policies = re.subn("<meta http-equiv.*default-src.*", "", page.read_text("utf-8"))
        assert policies == 1
        page.write_text(source + PROBE, "utf-8")
        command = [browser, *FLAGS.split(), f"--user-data-dir={tmp_path / 'profile'}"]
        command += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--window-size={width},900"]
        command += ["--no-sandbox"] * (os.geteuid() == 0)
        dom = subprocess.run([*command, page.as_uri()], capture_output=True, check=True, timeout=50)
        return json.loads(html.unescape(re.search('id="seen">(.*?)</pre>', dom.stdout.decode())[1]))

    return open_page


def test_names_with_markup_stay_text(tmp_path, look):
    seen = look(fill(tmp_path / "<img src=x>.db", [incident := everywhere(MARKUP)]))
    assert (seen["active"], seen["ran"]) == (0, False)
    assert seen["title"] == "Incidents in <img src=x>.db"
    assert seen["headings"] == [" → ".join(incident.chain)]
    assert seen["graphs"][0][:4] == incident.chain[:4]
    assert seen["fixes"] == [f"Fix: {MARKUP}"]


@pytest.mark.parametrize("width", [1200, 500])
def test_a_ring_of_100_and_long_names_are_readable(path, look, width):
    long = deadlock(["W" * 300, "調査担当のエージェント" * 3], ["é" * 28, "db"], at=NOON + 600)
    seen = look(fill(path, [ring(100), ring(100), long, stall(at=NOON + 300, detect=0)]), width)
    assert seen["graphs"] == [ring(100).chain[:-1], long.chain[:-1], ["research"]]
    assert (seen["spilled"], seen["clipped"], seen["overflow"]) == (0, 0, 0)
    assert seen["smallest"] >= 12
    assert seen["columns"] == [["deadlock", 8], ["stall", 4], ["deadlock", 4]]


def test_the_page_does_not_grow_with_the_store(path, report):
    page = path.with_suffix(".html")
    report(fill(path, [stall(f"agent {i}", at=NOON + i) for i in range(5000)]), "--html", page)
    assert page.stat().st_size < 200_000
    assert "Not shown: 4,950 cheaper causes" in page.read_text("utf-8")
