"""Durations in the store, in the report and as suggested limits."""

import hashlib
import json
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from deadlockguard._core.durations import Durations, qualified
from deadlockguard._history import database
from tests.incidents.samples import deadlock, fill, stall, stored

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def learn(path, calls, max_bytes=2**30):
    """Store the durations of healthy calls, which are given by kind and name."""
    durations = Durations()
    for (kind, name), times in calls.items():
        for seconds in times:
            durations.add(kind, name, seconds)
    database.add_durations(str(path), durations.take_unsaved(), max_bytes)
    return path


def suggested(report, path):
    document = tomllib.loads(report(path, "--suggest"))
    assert (list(document), list(document["tool"])) == (["tool"], ["deadlockguard"])
    return document["tool"]["deadlockguard"]


@pytest.fixture
def format_1(path):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(Path(__file__).with_name("format_1.sql").read_text("utf-8"))
    return path


def select(path, query):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(query).fetchall()


def test_a_report_reads_a_write_protected_format_1_and_leaves_it_as_it_is(format_1, report):
    format_1.chmod(0o444)
    before = hashlib.sha256(format_1.read_bytes()).digest()
    assert "2 incidents with 2 causes" in report(format_1)
    assert json.loads(report(format_1, "--format", "json"))["durations"] == []
    assert suggested(report, format_1) == {}
    assert hashlib.sha256(format_1.read_bytes()).digest() == before


def test_the_first_write_migrates_format_1_whole(format_1, report):
    rows, figures = select(format_1, "SELECT * FROM incidents"), report(format_1)
    learn(format_1, {("node", "shop/pay"): [1]})
    assert select(format_1, "PRAGMA user_version") == [(2,)]
    assert [row[:-1] for row in select(format_1, "SELECT * FROM incidents")] == rows
    assert report(format_1).startswith(figures)
    fill(format_1, [deadlock()])
    assert "3 incidents with 2 causes" in report(format_1)


def test_a_migration_that_fails_leaves_format_1(format_1, monkeypatch):
    before = format_1.read_bytes()
    first, second = database._MIGRATIONS
    monkeypatch.setattr(database, "_MIGRATIONS", (first, (*second, "no such statement")))
    with pytest.raises(sqlite3.Error):
        fill(format_1, [stall()])
    assert format_1.read_bytes() == before


def test_writes_add_up_and_the_report_shows_percentiles(path, report):
    learn(path, {("tool", "shop/search"): range(1, 51)})
    learn(path, {("tool", "shop/search"): range(51, 101)})
    [row] = json.loads(report(path, "--format", "json"))["durations"]
    assert (row["kind"], row["name"], row["calls"]) == ("tool", "shop/search", 100)
    found = [row[key] for key in ("p50", "p90", "p99", "longest")]
    assert found == pytest.approx([50, 90, 99, 100], rel=0.05)
    report(path, "--html", page := path.with_suffix(".html"))
    for shown in report(path), page.read_text("utf-8"):
        assert "p99" in shown and "shop/search" in shown


def test_the_names_that_were_seen_longest_ago_make_room(path):
    for batch in range(10):
        learn(path, {("node", f"{batch}.{n}"): [1] for n in range(16)}, max_bytes=64 * 1024)
    assert {name[0] for _, name in database.read_durations(str(path))} == {"8", "9"}


def test_suggestions_cover_the_healthy_calls_and_leave_room_for_a_model_retry(path, report):
    calls = {
        ("model_silence", "gpt"): [0.01] * 50,
        ("node", "a/answer"): [0.02] * 50,
        ("node", "b/export"): [0.02] * 50,
        ("node", "c/export"): [100] * 50,
        ("tool", "a/search"): [0.01] * 2,
    }
    table = suggested(report, learn(path, calls))
    limits = {name: policy.get("timeout") for name, policy in table["per"].items()}
    assert (table["model_timeout"], table["per"]["search"]) == (5, {"tool_timeout": 5})
    assert 3 * table["model_timeout"] < limits["answer"] < 60
    assert limits["export"] > 200
    assert report(path, "--suggest").count("too few") == 1


def test_a_name_in_several_graphs_is_suggested_with_the_limit_of_each(path, report):
    learn(path, {("node", "fast/export"): [0.02] * 50, ("node", "slow\n]/export"): [100] * 40})
    limit = suggested(report, path)["per"]["export"]["timeout"]
    fast, slow = report(path, "--suggest").splitlines()[-2:]
    assert fast.startswith("#   5: 50 healthy calls in fast,")
    assert slow.startswith(f"#   {limit}: 40 healthy calls in slow\\n],")


def test_an_agent_gets_a_suggestion_only_if_it_works_outside_a_crew(path, report):
    keys = ("task", "crew/write"), ("agent", "crew/writer"), ("agent", "Flow/critic")
    assert list(suggested(report, learn(path, dict.fromkeys(keys, (1,))))["per"]) == [
        "critic",
        "write",
    ]


@pytest.mark.parametrize("name", ["a.b", 'say "hi"\\', "two\nlines", "调研 #1]", "sub/node"])
def test_any_name_is_a_valid_key(path, report, name):
    assert list(suggested(report, learn(path, {("task", f"crew/{name}"): [1]}))["per"]) == [name]


def test_a_slash_in_a_name_outside_any_graph_is_kept(path, report):
    learn(path, {("function", qualified(None, "A/B test")): [1]})
    assert list(suggested(report, path)["per"]) == ["A/B test"]


def test_control_codes_in_a_name_never_reach_the_terminal(path, report):
    learn(path, {("node", "g/\x1b[2J\u202e\ud800"): [1]})
    assert (report(path) + report(path, "--suggest")).replace("\n", "").isprintable()


def labelled(incident, **labels):
    incident.labels = labels
    return incident


def test_different_graphs_have_different_causes(path, report):
    pairs = ("support", 1), ("support", 2), ("billing", 3)
    fill(path, [labelled(stall("model"), graph=graph, thread_id=id) for graph, id in pairs])
    causes = json.loads(report(path, "--format", "json"))["causes"]
    assert [(cause["graph"], cause["count"]) for cause in causes] == [
        ("support", 2),
        ("billing", 1),
    ]
    assert "Stall: model (in billing)" in report(path)
    assert "Labels: thread_id=3" in report(path)


def test_an_observed_incident_says_what_would_have_been_done(path, report):
    incident = deadlock()
    del incident.steps[1:]
    incident.steps[0].action, incident.would_have = "observed", "fallback"
    text = report(fill(path, [incident]))
    assert "observed ×1" in text and "If it were enforced: fallback" in text
    assert "to recover" not in text


def test_labels_that_json_cannot_hold_are_stored_as_text(path):
    fill(path, [labelled(stall(), score=float("nan"), pair={(1, 2): 3}, graph="\ud800")])
    assert stored(path)[0].labels == {"score": "nan", "pair": "{(1, 2): 3}", "graph": "\ud800"}
