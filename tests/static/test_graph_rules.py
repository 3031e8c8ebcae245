"""Each rule on real LangGraph graphs, with the healthy shapes that most resemble its faults."""

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint
from langgraph.graph import END, StateGraph
from langgraph.types import Command, Send

from deadlockguard import guard
from deadlockguard._api.validation import validate
from deadlockguard.langgraph._topology import read_graph
from tests.static.findings import found
from tests.static.graphs import State, build, unreadable

ROOTS = "market>analysis business>analysis analysis>decision decision>E"
DEFER = {"defer": True}


def a_or_b(state):
    return "b" if state.get("n") else "a"


def until_done(target, then=END):
    return lambda state: then if state.get("n") else target


def ping(to):
    def node(state):
        return Command(goto=to)

    return node


CASES = {
    "two roots, one started": (build("S>market " + ROOTS), ["warning unreachable: business"]),
    "two roots, both started": (build("S>market S>business " + ROOTS), []),
    "two roots, none started": (
        build(ROOTS),
        ["warning unreachable: market analysis business decision"],
    ),
    "uneven fan-in": (
        build("S>market S>pre pre>business " + ROOTS),
        ["warning double-run: analysis market business"],
    ),
    "uneven fan-in, deferred": (build("S>a S>b b>c a>d c>d", d=DEFER), []),
    "uneven fan-in, joined": (build("S>a S>b b>c a+c>d"), []),
    "uneven exclusive branches": (build("a>d b>c c>d", routers={"S": a_or_b}), []),
    "uneven fan-in in a loop": (
        build("S>p p>a p>b b>c a>d c>d", routers={"d": until_done("p")}),
        ["warning double-run: d a c"],
    ),
    "chained deferred nodes": (
        build("S>a a>d1 a>d2 d1>d2", d1=DEFER, d2=DEFER),
        ["warning double-run: d2 a d1"],
    ),
    "unconditional cycle": (build("S>a a>b b>a"), ["error endless-loop: a b"]),
    "self loop": (build("S>a a>a S>d", d=DEFER), ["error endless-loop: a"]),
    "edge to END cancels nothing": (build("S>a a>b b>a b>E"), ["error endless-loop: a b"]),
    "router to END cancels nothing": (
        build("S>a a>b b>a", routers={"b": (lambda s: END, [END])}),
        ["error endless-loop: a b"],
    ),
    "Command to END cancels nothing": (
        build("S>a a>b b>a", {"b": lambda s: Command(goto=END)}),
        ["error endless-loop: a b"],
    ),
    "router with no exit": (
        build("S>a b>a", routers={"a": (lambda s: "b", ["a", "b"])}),
        ["error endless-loop: a b"],
    ),
    "router that never takes its declared exit": (
        build("S>a", routers={"a": (lambda s: "a", ["a", END])}),
        ["warning endless-loop: a"],
    ),
    "unreadable router with no exit": (
        build("S>a b>a", routers={"a": (unreadable, ["a", "b"])}),
        ["warning endless-loop: a b"],
    ),
    "empty list leaves a closed map": (
        build("S>a b>a", routers={"a": (lambda s: [], ["a", "b"])}),
        [],
    ),
    "loop with an exit": (build("S>a b>a", routers={"a": until_done("b")}), []),
    "exit into an endless loop": (
        build("S>a b>a c>d d>c", routers={"a": until_done("b", "c")}),
        ["error endless-loop: c d"],
    ),
    "endless loop through a join": (
        build("S>a a>b a>c b+c>d d>a"),
        ["error endless-loop: a c d"],
    ),
    "Command ping-pong": (
        build("S>a", {"a": ping("b"), "b": ping("a")}),
        ["error endless-loop: a b"],
    ),
    "doubling Sends": (
        build("S>a", {"a": lambda s: Command(goto=[Send("a", {}), Send("a", {})])}),
        ["error endless-loop: a"],
    ),
    "fan-out that may be empty": (
        build("S>a w>a", routers={"a": lambda s: [Send("w", x) for x in s["log"]]}),
        [],
    ),
    "join over exclusive branches": (
        build("a+b>c c>d", routers={"S": (a_or_b, ["a", "b"])}),
        ["error dead-join: c a b"],
    ),
    "the same, deferred": (
        build("a+b>c", routers={"S": a_or_b}, c=DEFER),
        ["error dead-join: c a b"],
    ),
    "the same, with plain edges": (build("a>c b>c", routers={"S": a_or_b}, c=DEFER), []),
    "the same, unreadable": (
        build("a+b>c", routers={"S": (unreadable, ["a", "b"])}),
        ["warning dead-join: c a b"],
    ),
    "the same, far downstream and beside parallel work": (
        build("S>x S>r a>a2 b>b2 x+a2+b2>c", routers={"r": a_or_b}),
        ["error dead-join: c a2 b2"],
    ),
    "the same, with a loop in one branch": (
        build("t>a a2+b>c", routers={"S": a_or_b, "a": until_done("t", "a2")}),
        ["error dead-join: c a2 b"],
    ),
    "the same, after a loop": (
        build("S>w r>q a+b>c", routers={"w": until_done("w", "r"), "q": a_or_b}),
        ["error dead-join: c a b"],
    ),
    "the same, in a loop that only the join closes": (
        build("S>r a+b>c", routers={"r": a_or_b, "c": until_done("r")}),
        ["error dead-join: c a b"],
    ),
    "a loop fires the join": (build("S>r a>r a+b>c", routers={"r": a_or_b}), []),
    "branches that cross over": (
        build("a+b>c", routers={"S": a_or_b, "a": until_done("b"), "b": until_done("a")}),
        [],
    ),
    "a router picks both": (
        build("a+b>c", routers={"S": lambda s: ["a", "b"] if s["n"] else "a"}),
        [],
    ),
    "a router runs once for each Send": (
        build("a+b>c r>E", routers={"S": lambda s: [Send("r", x) for x in s["log"]], "r": a_or_b}),
        ["warning dead-join: c a b"],
    ),
    "join with a source that nothing starts": (
        build("S>a a+b>c c>d"),
        [
            "error dead-join: c b",
            "warning unreachable: b",
        ],
    ),
    "join on its own descendant": (build("S>a a+d>c c>d d>e"), ["error wait-cycle: c d"]),
    "join on its own descendant, with another way in": (build("S>a a>c a+d>c c>d"), []),
    "mutual joins": (build("S>m m+y>x m+x>y y>after"), ["error wait-cycle: y x"]),
    "ring of joins, in the order of waiting": (
        build("S>m m+q>p m+r>q m+p>r"),
        ["error wait-cycle: q r p"],
    ),
    "mutual joins after an unreadable node": (
        build("S>m m+y>x m+x>y", {"m": unreadable}),
        ["warning wait-cycle: y x"],
    ),
    "unreachable": (build("S>a a>E x>y y>x"), ["warning unreachable: x y"]),
    "reachable by an unreadable router": (build("S>a x>y", routers={"a": unreadable}), []),
    "reachable by an unreadable node": (build("S>a x>y", {"a": unreadable}), []),
    "empty fan-out": (build("S>a w>reduce", routers={"a": (lambda s: [], ["w"])}), []),
}
TYPO = ["warning unknown-target: a", "warning unreachable: b"]
CASES |= {
    "router typo": (build("S>a b>E", routers={"a": lambda s: "bb"}), TYPO),
    "goto typo": (build("S>a b>E", {"a": lambda s: Command(goto="bb")}), TYPO),
    "Send typo": (build("S>a b>E", {"a": lambda s: Command(goto=Send("bb", {}))}), TYPO),
    "label missing from the map": (
        build("S>a b>E", routers={"a": (lambda s: "bb" if s["n"] else "b", ["b"])}),
        ["error unknown-target: a"],
    ),
    "edge to no node": (
        build("S>a").add_edge("a", "nowhere"),
        ["error unknown-target: a"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_builder_and_compiled_graph(name):
    builder, expected = CASES[name]
    assert found(builder) == expected
    if name not in ("two roots, none started", "edge to no node"):  # LangGraph refuses these.
        assert found(builder.compile()) == expected


def test_findings_say_where_and_how():
    (loop,) = validate(build("S>a", {"a": ping("b"), "b": ping("a")})).findings
    assert "a → b → a" in loop.message and 'allow=["endless-loop"]' in loop.message
    assert (loop.file, loop.line) == (__file__, ping("a").__code__.co_firstlineno)
    assert loop.chain == ["a", "b", "a"]
    typo = validate(build("S>a review>E", routers={"a": lambda s: "reveiw"})).findings[0]
    assert "Did you mean 'review'?" in typo.fix
    assert "constant END" in validate(build("S>a", routers={"a": lambda s: "END"})).findings[0].fix


def test_a_checkpointer_or_a_breakpoint_may_pause_a_loop():
    loop = build("S>a a>b b>a")
    assert found(loop.compile(InMemorySaver())) == ["warning endless-loop: a b"]
    assert found(loop.compile(InMemorySaver(), interrupt_before=["b"])) == []
    assert found(loop.compile(InMemorySaver(), interrupt_after="*")) == []


@pytest.mark.skipif(not hasattr(StateGraph, "set_node_defaults"), reason="new in LangGraph 1.2")
def test_error_handlers_are_reachable_and_may_route():
    handled = {"error_handler": lambda s: Command(goto="rescue")}
    assert found(build("S>a a>b rescue>b", a=handled).compile()) == []
    assert found(build("S>a a>b b>a rescue>E", a=handled)) == ["warning endless-loop: a b"]
    default = build("S>a").set_node_defaults(error_handler=lambda s: {})
    assert found(default.compile()) == []
    idle = build("S>a", a={"error_handler": lambda s: {}})
    assert found(idle.set_node_defaults(error_handler=lambda s: {}).compile()) == []


def test_subgraphs_are_checked_once_under_their_path():
    inner = build("S>x x>y y>x").compile()
    middle = build("S>m", {"m": inner.with_retry()}).compile()
    outer = build("S>a a>b", {"a": middle, "b": middle})
    assert found(outer) == ["error endless-loop: a/m/x a/m/y"]
    assert found(outer.compile(InMemorySaver())) == ["warning endless-loop: a/m/x a/m/y"]


def test_a_subgraph_called_from_a_function_is_checked():
    inner = build("S>m m+y>x m+x>y").compile()
    outer = build("S>a", {"a": lambda s: {"n": inner.invoke(s)}})
    assert found(outer) == ["error wait-cycle: a/y a/x"]


def test_a_subgraph_routes_in_its_parent():
    def handoff(to):
        return build("S>x x>x", {"x": lambda s: Command(goto=to, graph=Command.PARENT)}).compile()

    assert found(build("S>a a>a b>E", {"a": handoff("b")})) == []
    assert found(build("S>a b>E", {"a": handoff("bb")})) == ["warning unknown-target: a"]


def test_a_guard_s_own_allow_holds_wherever_the_graph_is_used():
    service = guard(build("S>x x>x").compile(), allow=["endless-loop"])
    assert found(service) == found(build("S>a", {"a": service})) == []
    assert found(build("S>a a>a", {"a": service})) == ["error endless-loop: a"]


def test_acyclic_forbids_each_cycle():
    graph = build("S>a b>a c>a", routers={"a": (unreadable, ["b", "c", END])})
    assert found(graph) == []
    assert found(graph, acyclic=True) == ["error cycle: a b", "error cycle: a c"]
    assert found(build("S>a a>b a>c b+c>d"), acyclic=True) == []


def test_entrypoints_and_empty_builders_pass():
    assert found(entrypoint()(lambda n: n)) == []
    assert found(StateGraph(State)) == []


def test_a_node_added_after_compiling_is_not_part_of_the_graph():
    builder = build("S>a")
    graph = builder.compile()
    builder.add_node("late", lambda s: {}).add_edge("a", "late").add_edge("late", "a")
    assert found(graph) == []


def test_long_graphs_need_no_recursion():
    chain = " ".join(f"n{i}>n{i + 1} n{i}>m{i} m{i}+n{i + 1}>j{i}" for i in range(1500))
    assert found(build(f"S>n0 {chain}")) == []
    (loop,) = validate(build(f"S>n0 {chain} n1500>n0")).findings
    assert len(loop.nodes) == 1501 and len(loop.message) < 400


def test_what_the_adapter_asks():
    topology = read_graph(
        build("S>a a>b c>d x>y", {"d": ping("x")}, {"b": until_done("b", "c")}).compile()
    )
    assert (topology.routed, topology.commanding) == ({"b"}, {"d"})
    assert topology.may_run_after(["c"]) == {"d", "x", "y"}
    assert topology.may_run_after(["b"]) == {"b", "c", "d", "x", "y"}
    assert topology.may_run_after(["y"]) == set()
    opaque = read_graph(build("S>a a>b b>c", {"b": unreadable}))
    assert opaque.may_run_after(["a"]) == {"a", "b", "c"}
    assert opaque.may_run_after(["c"]) == set()
