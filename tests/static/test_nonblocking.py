"""A function counts as unable to hang only if all that it does is look at its input."""

import asyncio
import queue
import time
from functools import partial

import pytest

import deadlockguard as dg
from deadlockguard._static.nonblocking import only_reads_data

LIMIT, JOBS, NOT_YET_SET = 3, queue.Queue(), None


class Job:
    pass


class Client:
    def __getitem__(self, key):
        return time.sleep(9)

    def route(self, state):
        return state["next"]


FLAGS = Client()


def usual(state):
    """It has a docstring."""
    tool_calls = getattr(state["messages"][-1], "tool_calls", None)
    if tool_calls and state.get("laps", 0) + 1 < LIMIT:
        return "tools"
    last = state.messages[-1]
    return "__end__" if isinstance(last, Job) or "done" in last.content.lower() else "again"


def spins(state):
    while state["busy"]:
        pass


def rebinds_its_input(state):
    state = state["queue"]
    return state.get("job")


def imports(state):
    import json  # noqa: F401


def enters(state):
    with state["lock"]:
        return "a"


def shadows_a_builtin(state):
    len = state["function"]
    return len(state)


async def awaits(state):
    return await state["future"]


async def only_async(state):
    return state["next"]


def closing_over(value):
    return lambda state: value["next"]


QUICK = [
    usual,
    only_async,
    lambda state: [Job(item) for item in state["items"] if item],
    lambda state: "a" if any(m.content for m in state["messages"]) else "b",
]
MAY_HANG = [
    *(spins, rebinds_its_input, imports, enters, shadows_a_builtin, awaits),
    *(closing_over(FLAGS), FLAGS.route, partial(usual), dg.agent_endpoint(usual), len),
    lambda state: time.sleep(state["seconds"]),
    lambda state: asyncio.run(state["job"]),
    lambda state: JOBS.get(),
    lambda state: NOT_YET_SET["next"],
    lambda state: FLAGS["next"],
    lambda state: Client(),
    lambda state: usual(state),
    lambda state: state["decide"](),
    lambda state: state.messages(),
    lambda state: state["client"].get("next"),
    lambda state: state["order"].customer,
    lambda state: getattr(state["order"], "customer", None),
    lambda state: [job.result() for job in state["jobs"]],
    lambda state: (lambda: print(state))(),
    eval("lambda state: 'there is no source'"),
]


def is_quick(function):
    return only_reads_data(function, {"messages", "content", "tool_calls"}, [Job])


@pytest.mark.parametrize("function", QUICK)
def test_a_function_that_only_reads_its_input(function):
    assert is_quick(function)


@pytest.mark.parametrize("function", MAY_HANG)
def test_anything_else_may_hang(function):
    assert not is_quick(function)


def test_source_that_was_edited_after_its_import_is_not_believed(tmp_path):
    path, scope = tmp_path / "routers.py", {"time": time}
    path.write_text("def route(state):\n    return 'a'\n")
    exec(compile("def route(state):\n    time.sleep(9)\n", str(path), "exec"), scope)
    assert not is_quick(scope["route"])
