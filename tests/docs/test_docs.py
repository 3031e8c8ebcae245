"""The code in the README, the docs, the examples and the notebooks runs as it is written."""

import re
import runpy
from pathlib import Path

import pytest

from tests.support import run_script

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / name for name in ("README.md", "CHANGELOG.md", "examples/README.md")]
PAGES += sorted(ROOT.glob("docs/*.md"))
RESULTS = {
    "hung_model": "Refunds take five days.",
    "looping_agent": "The handbook is unavailable.",
    "dependency_cycle": "three sources for a guessed scope",
    "contention": "['cached",
    "priority_inversion": "['archiver', 'routine']",
    "stuck_orchestrator": "['research', 'draft', 'signed off']",
}

pytestmark = pytest.mark.timeout(180)


def code_in(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [p for p in PAGES if code_in(p)], ids=lambda page: page.name)
def test_the_code_of_a_page_runs(tmp_path, page):
    assert run_script(tmp_path, code_in(page) + "\nprint('ran')", 170).endswith("ran\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)


@pytest.mark.parametrize("framework", ["langgraph", "crewai"])
@pytest.mark.parametrize("stall", RESULTS)
def test_an_example_gets_its_result(tmp_path, framework, stall):
    example = (ROOT / f"examples/{framework}_{stall}.py").read_text("utf-8")
    assert RESULTS[stall] in run_script(tmp_path, example, 170)


@pytest.mark.parametrize("name", ["langgraph_tour", "crewai_tour", "hang_to_postmortem"])
def test_a_notebook_runs_and_draws_a_report(tmp_path, name):
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=170)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("<svg" in output.get("data", {}).get("text/html", "") for output in outputs)
    if name == "hang_to_postmortem":  # A shell command that fails does not fail its cell.
        assert "pricing" in (tmp_path / "report.html").read_text("utf-8")


def test_the_reference_is_what_the_docstrings_say():
    page = runpy.run_path(str(ROOT / "docs/make_reference.py"))["page"]()
    assert (ROOT / "docs/reference.md").read_text("utf-8") == page, "Run docs/make_reference.py."
