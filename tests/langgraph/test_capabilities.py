"""Each private name can be lost without losing the rest, and what we assume of them holds."""

import logging

import langgraph.pregel._call
import pytest
from langchain.agents import create_agent
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import task
from langgraph.graph import END, START
from langgraph.graph._branch import BranchSpec
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.pregel._read import PregelNode
from langgraph.types import Command, interrupt

import deadlockguard as dg
from deadlockguard.langgraph import _compat
from tests.langgraph.kit import (
    HELLO,
    SOON,
    THREAD,
    WAYS,
    Model,
    blocks,
    build,
    graph,
    hangs,
    says,
    since,
    tool_results,
)
from tests.support import run_script


@pytest.fixture
def warnings(caplog):
    """Forgets what has been probed, and returns a function that lists the warnings since."""
    caches = _compat._missing, _compat.warn_of, _compat._identifier
    for cache in caches:
        cache.cache_clear()
    with caplog.at_level(logging.WARNING, "deadlockguard"):
        yield lambda: [r.getMessage() for r in caplog.records if "capability" in r.getMessage()]
    for cache in caches:
        cache.cache_clear()


def a_node_still_times_out(never, **compiling):
    builder = build("S>a", {"a": blocks(never)})
    app = dg.guard(
        builder.compile(**compiling), per={"a": dg.Policy(timeout=SOON, fallback=says("spare"))}
    )
    return [app.invoke({}, {"configurable": {"thread_id": n}})["log"] for n in "12"] == [
        ["spare"]
    ] * 2


def test_every_capability_is_on_with_this_release(never, warnings):
    assert a_node_still_times_out(never, checkpointer=InMemorySaver())
    assert (warnings(), _compat.missing()) == ([], frozenset())


@pytest.mark.parametrize(
    ("holder", "name", "capability"),
    [
        (BranchSpec, "_route", "routers"),
        (BranchSpec, "_aroute", "routers"),
        *((ToolNode, name, "tools") for name in ("_run_one", "_arun_one", "_parse_input")),
        *((ToolNode, name, "tools") for name in ("_execute_tool_sync", "_execute_tool_async")),
        (ToolNode, "_combine_tool_outputs", "tools"),
        (type(task(abs)), "clear_cache", "tasks"),
        (Pregel, "_defaults", "checkpoints"),
        (langgraph.pregel._call, "identifier", "cache"),
    ],
)
def test_a_name_that_is_gone_turns_off_one_capability(never, warnings, holder, name, capability):
    with pytest.MonkeyPatch.context() as patch:  # LangGraph itself needs the name in order to run.
        patch.delattr(holder, name)
        _compat.missing()
    assert a_node_still_times_out(never)
    [warning] = warnings()
    assert f"The {capability!r} capability is off" in warning
    assert _compat.Capability[capability.upper()].value in warning


@pytest.mark.parametrize(
    ("name", "moved", "capabilities"),
    [
        ("CALL", "gone", ["tasks", "scheduler"]),
        ("SEND", "gone", ["channels"]),
        ("RUNTIME", "gone", ["channels"]),
        ("_SCRATCHPAD", "gone", ["interrupts"]),
        ("_RUNNER_KEYS", frozenset({"gone"}), ["scheduler"]),
        ("_LOOP_FIELDS", ("gone",), ["scheduler"]),
    ],
)
def test_so_does_one_that_only_a_run_shows(monkeypatch, never, warnings, name, moved, capabilities):
    monkeypatch.setattr(_compat, name, moved)
    assert a_node_still_times_out(never, checkpointer=InMemorySaver())
    assert [warning.split("'")[1] for warning in warnings()] == capabilities


def test_tool_timeout_does_without_the_tool_nodes_private_names(never, warnings):
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(ToolNode, "_run_one")
        _compat.missing()
    agent = create_agent(
        Model(tools=["hang"]), [tool("hang", description="Hangs.")(lambda: never.wait())]
    )
    assert tool_results(dg.guard(agent, tool_timeout=SOON).invoke(HELLO))["hang"].status == "error"


def test_guard_raises_only_where_a_setting_needs_what_is_off(monkeypatch, warnings):
    job = task(lambda: 1, name="job")
    app = graph("S>a", {"a": lambda state: {"n": job().result()}})
    monkeypatch.delattr(type(job), "clear_cache")
    assert dg.guard(app, timeout=60).invoke({})["n"] == 1
    with pytest.raises(dg.GuardError, match=r"per\['job'\] may need the 'tasks' capability"):
        dg.guard(app, per={"job": dg.Policy(timeout=1)})


def test_guard_refuses_a_release_whose_nodes_it_cannot_wrap(monkeypatch, warnings):
    app = graph("S>a")
    monkeypatch.delattr(PregelNode, "copy")
    with pytest.raises(dg.GuardError, match="cannot guard the nodes of langgraph"):
        dg.guard(app)


def test_a_release_before_1_0_gets_one_clear_error(tmp_path):
    (tmp_path / "langgraph").mkdir()
    (tmp_path / "langgraph" / "__init__.py").touch()
    (tmp_path / "langgraph" / "version.py").write_text('__version__ = "0.6.11"')
    script = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        import deadlockguard as dg
        try:
            dg.guard(type("Pregel", (), {{"__module__": "langgraph.pregel"}})())
        except dg.GuardError as error:
            print(error)
    """
    assert "needs langgraph 1.0 or later, and 0.6.11 is installed" in run_script(tmp_path, script)


def runner(config):
    return _compat.runner_of(config["configurable"][_compat.CALL])


@pytest.mark.parametrize(
    ("way", "options"),
    [("invoke", {}), ("ainvoke", {}), pytest.param("ainvoke", {"timeout": 60}, marks=since(1, 2))],
)
def test_a_task_leads_to_its_run_and_its_slots(way, options):
    def look(state, config):
        found = runner(config)
        own = {t.id: t.name for t in _compat.tasks(found)}[
            config["configurable"]["checkpoint_ns"][len("a:") :]
        ]
        ran = _compat.has_run(found, "first"), _compat.has_run(found, "a")
        return {
            "log": [
                _compat.nodes_in(found) == app.nodes,
                own,
                *ran,
                bool(_compat.event_loop(found)),
                _compat.slots(found),
            ]
        }

    async def alook(state, config):
        return look(state, config)

    app = graph("S>first first>a", {"a": look if way == "invoke" else alook}, {"a": options})
    log = WAYS[way](app, {}, {"max_concurrency": 3})["log"]
    assert log == ["first", True, "a", True, False, way == "ainvoke", 3]


def test_only_parallel_tasks_take_slots():
    async def look(state, config):
        return {"log": [[t.name for t in _compat.pooled(runner(config))]]}

    log = WAYS["ainvoke"](graph("S>a a>b a>c", {"a": look, "b": look}), {})["log"]
    assert log[:2] == [[], ["b", "c"]]


def test_each_task_has_a_runtime_and_callbacks_of_its_own(go):
    def look(state, config):
        return {
            "log": [
                (
                    config["configurable"],
                    config["configurable"][_compat.RUNTIME],
                    config["callbacks"],
                )
            ]
        }

    first, second = go(graph("S>a S>b", {"a": look, "b": look}), {})["log"]
    assert not any(mine is theirs for mine, theirs in zip(first, second, strict=True))


def test_questions_are_counted_without_being_moved_on():
    def node(state, config):
        conf = config["configurable"]
        _compat.count_questions(conf)
        log = [
            _compat.questions(conf),
            interrupt(1),
            _compat.questions(conf),
            _compat.questions(conf),
        ]
        _compat.ask_again(conf, "extra")
        return {"log": [*log, interrupt(1), interrupt(2)]}

    app = graph("S>a", {"a": node}, checkpointer=InMemorySaver())
    app.invoke({}, THREAD)
    log = app.invoke(Command(resume="yes"), THREAD)["log"]
    assert log == [(0, 0), "yes", (1, 1), (1, 1), "yes", "extra"]


def test_half_filled_joins_are_in_the_channels():
    runners = []
    node = lambda state, config: runners.append(runner(config))  # noqa: E731
    graph("S>a a+b>c", {"a": node}).invoke({})
    assert list(_compat.half_filled_joins(runners[0])) == [("c", ["a"], ["b"])]


def test_a_run_knows_what_it_resumes_and_saves_an_extra_write():
    seen = []

    def node(state, config):
        found = runner(config)
        saver, at = _compat.checkpoint_of(found)
        seen.append((_compat.is_nested(found), saver, _compat.being_answered(found)))
        _compat.write_once(found, "key", ("note", len(seen)))
        ats.append(at)
        interrupt("ok?")

    app, ats = graph("S>a", {"a": node}, checkpointer=InMemorySaver()), []
    [asked] = app.invoke({}, THREAD)["__interrupt__"]
    assert app.invoke(Command(resume="yes"), THREAD) == {"log": []}
    assert seen == [(False, app.checkpointer, []), (False, app.checkpointer, [asked.id])]
    assert ("key", "note", 1) in app.checkpointer.get_tuple(ats[1]).pending_writes


def test_a_checkpointer_keeps_the_first_write_under_an_id():
    app = graph("S>a", checkpointer=InMemorySaver())
    app.invoke({}, THREAD)
    at = app.get_state(THREAD).config
    for value in 1, 2:
        app.checkpointer.put_writes(at, [("note", value)], "id")
    assert app.checkpointer.get_tuple(at).pending_writes == [("id", "note", 1)]


def test_the_parts_of_a_node():
    function, step = says("a"), RunnableLambda(dict)
    builder = build("S>a", {"a": function, "b": hangs, "c": step | step})
    nodes = builder.add_conditional_edges("a", function, [END]).compile().nodes
    assert [_compat.has_code(nodes[name]) for name in (START, "a")] == [False, True]
    assert [_compat.function_of(nodes[name].bound) for name in "ab"] == [function, hangs]
    assert [bool(_compat.sync_part(nodes[name].bound)) for name in "abc"] == [True, False, False]
    assert _compat.steps_of(nodes["c"].bound) == nodes["c"].node.steps[:2]
    assert [_compat.branch_of(w) and _compat.branch_of(w).ends for w in nodes["a"].writers] == [
        None,
        {END: END},
    ]


def test_a_tool_node_answers_in_the_shape_of_its_input():
    @tool
    def plain():
        """Sync."""

    @tool
    async def awaited():
        """Async."""

    assert [_compat.is_sync_tool(each) for each in (plain, awaited)] == [True, False]
    calls = [{"type": "tool_call", "name": "plain", "args": {}, "id": "1"}]
    assert _compat.answer_each(ToolNode([plain]), calls, lambda call: call["id"]) == {
        "messages": ["1"]
    }
