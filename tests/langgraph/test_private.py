"""What we assume of LangGraph's and LangChain's internals, tried on unguarded graphs."""

import sys

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import task
from langgraph.graph import END, START
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, RetryPolicy, interrupt

import deadlockguard as dg
from deadlockguard.langgraph import _compat
from tests.langgraph.kit import THREAD, WAYS, build, graph, hangs, says


@pytest.mark.parametrize(("holder", "function"), [row[:2] for row in _compat.RELIED_ON])
def test_guard_refuses_a_langgraph_that_has_changed(monkeypatch, holder, function):
    app = graph("S>a")
    monkeypatch.setattr(holder, function, lambda: None)
    _compat.check.cache_clear()
    with pytest.raises(dg.GuardError, match=f"internals have changed.*{function} lacks"):
        dg.guard(app)


def runner(config):
    return _compat.runner_of(config["configurable"][_compat.CALL])


def test_a_starting_graph_can_be_switched_for_one_call(go):
    found = []

    class Switch(BaseCallbackHandler):
        run_inline = raise_error = True

        def on_chain_start(self, *args, **kwargs):
            if starting := _compat.starting_graph(sys._getframe()):
                found.append((starting[0], _compat.is_invoked(starting[1])))
                assert self in _compat.callbacks_of(starting[1]).inheritable_handlers
                _compat.run_instead(starting[1], graph("S>other"))

    app = graph("S>a")
    assert go(app, {}, {"callbacks": [Switch()]})["log"] == ["other"]
    list(app.stream({}, {"callbacks": [Switch()]}))
    assert found == [(app, True), (app, False)]
    assert app.invoke({})["log"] == ["a"]


@pytest.mark.parametrize(("way", "timeout"), [("invoke", None), ("ainvoke", None), ("ainvoke", 60)])
def test_a_task_leads_to_its_run_and_its_slots(way, timeout):
    def look(state, config):
        found = runner(config)
        own = {t.id: t.name for t in _compat.tasks(found)}[config["configurable"][_compat.TASK_ID]]
        ran = _compat.has_run(found, "first"), _compat.has_run(found, "a")
        return {
            "log": [
                _compat.nodes_and_step(found) == (app.nodes, 2),
                own,
                *ran,
                _compat.is_async(found),
                _compat.slots(found),
            ]
        }

    async def alook(state, config):
        return look(state, config)

    app = graph(
        "S>first first>a", {"a": look if way == "invoke" else alook}, {"a": {"timeout": timeout}}
    )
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


def test_a_task_and_a_retry_policy():
    assert _compat.task_function(task(hangs)) == (hangs, None)
    policy = RetryPolicy(retry_on=KeyError)
    assert [_compat.retries(policy, error) for error in (KeyError(), OSError())] == [True, False]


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
