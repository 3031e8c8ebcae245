"""Sync code runs where it runs unguarded, and under a deadline the executor's bound still holds."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain.agents import create_agent
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import BaseTool, tool
from langgraph.func import entrypoint, task
from langgraph.graph import END

import deadlockguard as dg
from tests.langgraph.kit import HELLO, SOON, Model, build, graph, needs_async_config, says


def as_tool_class(work):
    class Work(BaseTool):
        name: str = "work"
        description: str = "Works."

        def _run(self):
            work()

    return create_agent(Model(tools=["work"]), [Work()])


def as_task(work):
    job = task(lambda: work(), name="work")

    @entrypoint()
    async def flow(input):
        return await job()

    return flow


#: Each makes a graph whose only sync code of the user's calls `work`.
KINDS = {
    "node": lambda work: graph("S>work", {"work": lambda state: work()}),
    "lambda": lambda work: graph("S>work", {"work": RunnableLambda(lambda state: work())}),
    "router": lambda work: (
        build("S>work", {"work": RunnableLambda(dict)})
        .add_conditional_edges("work", lambda state: work() or END, [END])
        .compile()
    ),
    "tool": lambda work: create_agent(
        Model(tools=["work"]), [tool("work", description="Works.")(lambda: work())]
    ),
    "tool class": as_tool_class,
    "task": as_task,
}


@pytest.fixture(params=[pytest.param(k, marks=[needs_async_config] * (k == "task")) for k in KINDS])
def kind(request):
    return request.param


def serve(pool, *apps):
    async def main():
        asyncio.get_running_loop().set_default_executor(pool)
        return await asyncio.gather(*(app.ainvoke(HELLO) for app in apps), return_exceptions=True)

    return asyncio.run(main())


def test_bare_sync_code_of_an_async_run_is_on_the_loops_executor(kind):
    local, found = threading.local(), []
    pool = ThreadPoolExecutor(1, initializer=lambda: setattr(local, "connection", "open"))
    work = lambda: found.append((local.connection, threading.current_thread().daemon))  # noqa: E731
    serve(pool, *[dg.guard(KINDS[kind](work))] * 3)
    assert found == [("open", False)] * 3


def test_bare_parallel_nodes_of_a_sync_run_are_on_langgraphs_pool():
    def note(state):
        thread = threading.current_thread()
        return {"log": [(thread.name.split("-")[0], thread.daemon)]}

    app = graph("S>a S>b", {"a": note, "b": note})
    assert dg.guard(app).invoke({}) == app.invoke({})


def test_under_a_deadline_the_executors_bound_holds(kind):
    alone, overlaps = threading.Lock(), []

    def work():
        overlaps.append(not alone.acquire(blocking=False))
        threading.Event().wait(0.005)
        alone.release()

    serve(ThreadPoolExecutor(1), *[dg.guard(KINDS[kind](work), timeout=60)] * 6)
    assert overlaps == [False] * 6


def test_stopped_work_gives_its_thread_back(kind):
    held = threading.Lock()  # A wait for a plain lock cannot be unwound.
    with held:
        stuck = dg.guard(
            KINDS[kind](lambda: held.acquire() and held.release()),
            per={"work": dg.Policy(timeout=10 * SOON)},
        )
        healthy = graph("S>a a>b b>c c>d", dict.fromkeys("abcd", says("ok")))
        stopped, result = serve(ThreadPoolExecutor(1), stuck, healthy)
    assert (type(stopped), result["log"]) == (dg.StallError, ["ok"] * 4)


def test_time_in_the_executors_queue_is_not_the_nodes(clock, run):
    app = dg.guard(
        graph("S>a S>b S>c", dict.fromkeys("abc", lambda s: clock.advance(40))), timeout=60
    )
    assert (serve(ThreadPoolExecutor(1), app), run.incidents) == ([None], [])


@needs_async_config
def test_runs_that_fill_the_executor_while_they_wait_for_it_are_a_deadlock():
    both_started = threading.Barrier(2)

    @entrypoint()
    def flow(input):
        both_started.wait()
        return task(abs)(-1).result()

    app = dg.guard(flow)
    [error] = [each for each in serve(ThreadPoolExecutor(2), app, app) if each != 1]
    assert error.incident.chain == ["flow", "abs", "pool slot", "flow"]
