import logging
import random
import subprocess
import sys

import networkx as nx
import pytest

from deadlockguard._api.validation import enforce, validate
from deadlockguard._model.frameworks import framework_of
from deadlockguard._model.graphs import loops
from deadlockguard.errors import InvalidGraphError
from tests.static.findings import found
from tests.static.graphs import build

RING = {"edges": [("after", "a"), ("a", "b"), ("b", "c"), ("c", "a"), ("c", "before")]}


def test_a_dependency_cycle_is_named_in_order_and_alone():
    assert found(RING) == ["error wait-cycle: a b c"]
    assert found(nx.DiGraph(RING["edges"])) == ["error wait-cycle: a b c"]
    assert found(RING, acyclic=True, allow=["wait-cycle"]) == ["error cycle: a b c"]


def test_each_cycle_is_reported_even_behind_another():
    edges = [(1, 2), (2, 1), (3, 1), (3, 3), (4, "4")]
    assert found({"edges": edges}) == ["error wait-cycle: 1 2", "error wait-cycle: 3"]


def test_dependencies_agree_with_networkx():
    for seed in range(300):
        graph = nx.gnm_random_graph(8, random.Random(seed).randint(0, 14), seed, directed=True)
        groups = [g for g in nx.strongly_connected_components(graph) if len(g) > 1]
        assert sorted(loops(nx.to_dict_of_lists(graph))) == sorted(map(sorted, groups))
        findings = validate(graph).findings
        assert len(findings) == len(groups)
        assert all(nx.is_path(graph, [int(name) for name in f.chain]) for f in findings)


def test_a_long_ring_needs_no_recursion():
    (finding,) = validate(nx.cycle_graph(20_000, nx.DiGraph)).findings
    assert len(finding.nodes) == 20_000


def test_allow_lets_a_rule_pass_and_checks_its_names():
    assert validate(RING, allow="wait-cycle").passed
    with pytest.raises(ValueError, match=r"no rule 'deadlock'.*wait-cycle, dead-join"):
        validate(RING, allow=["deadlock"])


@pytest.mark.parametrize("app", [None, "graph", {}, nx.Graph(), dict, type(build("S>a"))])
def test_an_unusable_object_is_told_what_is_valid(app):
    with pytest.raises(TypeError, match="Pass a LangGraph builder"):
        validate(app)


@pytest.mark.parametrize("edges", [None, "ab", ["ab"], [("a",)], [("a", None)], [(["a"], "b")]])
def test_bad_edges_are_refused(edges):
    with pytest.raises(ValueError, match="pair"):
        validate({"edges": edges})


def test_enforce_raises_on_errors_and_logs_a_warning_once(caplog):
    with pytest.raises(InvalidGraphError, match="a → b → c → a") as raised:
        enforce(RING)
    assert raised.value.report.errors[0].rule == "wait-cycle"
    with caplog.at_level(logging.WARNING, "deadlockguard"):
        for _ in range(2):
            enforce(build("S>a logged_once>E"))
    assert ["logged_once" in record.getMessage() for record in caplog.records] == [True]


def test_names_stay_text():
    name = "<b>\x1b[2J"
    report = validate({"edges": [(name, name)]})
    assert "\x1b" not in str(report)
    page = report._repr_html_()
    assert "<svg" in page and "&lt;b&gt;" in page and name not in page
    assert "No findings" in validate({"edges": []})._repr_html_()


def test_framework_of():
    builder = build("S>a")
    subclass = type("Mine", (type(builder),), {})
    assert {framework_of(x) for x in (builder, builder.compile(), subclass)} == {"langgraph"}
    assert framework_of(RING) is None


def test_validating_edges_imports_no_framework():
    code = (
        "import sys; from deadlockguard._api.validation import validate;"
        "assert not validate({'edges': [(1, 1)]}).passed;"
        "assert not {'langgraph', 'crewai'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
