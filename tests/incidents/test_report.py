import json
import time

import pytest

from deadlockguard._cli import main
from tests.incidents.samples import NOON, deadlock, everywhere, fill, ring, stall


@pytest.fixture
def week(path):
    """Three quick deadlocks of one cause, one of another, and a long stall."""
    return fill(
        path,
        [
            deadlock(detect=1),
            deadlock(["executor", "analyst"], ["api", "db"], at=NOON + 60, detect=6),
            deadlock(detect=2),
            deadlock(["writer", "editor"], ["db", "draft"], detect=7),
            stall(detect=80),
        ],
    )


@pytest.fixture
def figures(report):
    return lambda *words: json.loads(report(*words, "--format", "json"))


def test_causes_are_ranked_by_time_lost_and_not_by_count(week, figures):
    causes = figures(week)["causes"]
    assert [(c["chain"][0], c["count"], c["time_lost"]) for c in causes] == [
        ("research", 1, 80),
        ("executor", 3, 12),
        ("writer", 1, 8),
    ]
    assert causes[1]["latest"]["at"] == NOON + 60
    assert causes[1]["fix"] == "take the locks in the same order everywhere."


def test_each_kind_has_its_share_and_its_times(week, figures):
    stalls, deadlocks = figures(week)["kinds"]
    assert (deadlocks["share_of_incidents"], deadlocks["share_of_time_lost"]) == (0.8, 0.2)
    assert deadlocks["time_to_detect"] == {"median": 4, "worst": 7}
    assert deadlocks["time_to_recover"] == {"median": 1, "worst": 1}
    assert (stalls["time_to_recover"], stalls["actions"]) == (None, {"reported": 1})


def test_resources_are_ranked(week, figures):
    found = [(r["name"], r["count"], r["time_lost"]) for r in figures(week)["resources"]]
    assert found == [("db", 4, 20), ("api", 3, 12), ("draft", 1, 8)]


@pytest.mark.parametrize(
    ("one", "other", "causes"),
    [
        (deadlock("abc", "xyz"), deadlock("bca", "yzx"), 1),
        (deadlock("abc", "xyz"), deadlock("acb", "xyz"), 2),
        (deadlock("aab", "xyz"), deadlock("aba", "yzx"), 1),
        (deadlock("ab", ["order:7", "x"]), deadlock("ab", ["order:123456789", "x"]), 1),
        (deadlock("ab", ["job-9f1c2ab4-77de", "x"]), deadlock("ab", ["job-cafe0012-1b2c", "x"]), 1),
        (stall("step1"), stall("step2"), 2),
    ],
)
def test_what_counts_as_one_cause(path, figures, one, other, causes):
    assert figures(fill(path, [one, other]))["cause_count"] == causes


def test_the_text(week, report):
    assert report(week, "--top", 2) == (
        """\
5 incidents with 3 causes cost 100.0 s, from 2026-06-01 12:00:00 to 2026-06-01 12:01:00 UTC.

1. Stall: research
   80.0 s lost (80%) in 1 incident: reported ×1
   To detect 80.0 s / 80.0 s (median / worst)
   Last seen 2026-06-01 12:00:00 UTC

2. Deadlock: executor → api → analyst → db → executor
   12.0 s lost (12%) in 3 incidents: fallback ×3
   To detect 2.0 s / 6.0 s, to recover 1.0 s / 1.0 s (median / worst)
   Last seen 2026-06-01 12:01:00 UTC
   At agents.py:41 in work
   At agents.py:42 in work
   Fix: take the locks in the same order everywhere.

Not shown: 1 cheaper cause. Raise --top to see more.

Kind       Incidents      Time lost   To detect (median / worst)      To recover
stall        1 (20%)   80.0 s (80%)              80.0 s / 80.0 s               –
deadlock     4 (80%)   20.0 s (20%)                4.0 s / 7.0 s   1.0 s / 1.0 s

Contended resource   Incidents      Time lost
db                     4 (80%)   20.0 s (20%)
api                    3 (60%)   12.0 s (12%)

Not shown: 1 cheaper resource. Raise --top to see more.
"""
    )


def test_a_long_ring_takes_one_short_line(path, report):
    assert "lock_1 → … 195 more … → lock_99 → agent_0\n" in report(fill(path, [ring(100)]))


def test_control_codes_never_reach_the_terminal(path, report):
    out = report(fill(path, [everywhere("\x1b[2J\r\u202e\ud800")]))
    assert "\\x1b[2J" in out
    assert out.replace("\n", "").isprintable()


def test_since_leaves_out_older_incidents(path, figures):
    fill(path, [stall(at=time.time() - hours * 3600) for hours in (1, 3, 30)])
    assert [figures(path, "--since", age)["count"] for age in ("90m", "1d", "2d")] == [1, 2, 3]


@pytest.mark.parametrize("incidents", [[], [stall(detect=0)]])
def test_no_incidents_or_no_time_lost_is_reported_in_every_format(path, report, figures, incidents):
    fill(path, incidents)
    page = path.with_suffix(".html")
    report(path, "--html", page)
    assert figures(path)["count"] == len(incidents)
    assert ("No incidents." in report(path)) == (not incidents)
    assert ("No incidents." in page.read_text("utf-8")) == (not incidents)


def test_the_store_defaults_to_the_variable_and_then_to_incidents_db(path, report, monkeypatch):
    monkeypatch.chdir(path.parent)
    fill(path, [stall("here")])
    assert "Stall: here" in report()
    monkeypatch.setenv("DEADLOCKGUARD_STORE", fill(path.with_name("b.db"), [stall("there")]))
    assert "Stall: there" in report()


def test_a_missing_store_is_explained_and_not_created(path, report):
    assert "no store at" in report(path, status=2)
    assert not path.exists()


def test_a_damaged_store_is_explained(path, report):
    fill(path, [ring(100)])
    path.write_bytes(path.read_bytes()[:5000])
    assert "cannot be read" in report(path, status=2)


def test_the_page_never_overwrites_a_store(path, week, report, monkeypatch):
    monkeypatch.chdir(path.parent)
    assert "would overwrite" in report("--html", "incidents.db", status=2)
    assert "5 incidents" in report()


@pytest.mark.parametrize("words", [["--since", "yesterday"], ["--top", "0"]])
def test_bad_options_name_the_value(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["report", *words])
    assert repr(words[1]) in capsys.readouterr().err
