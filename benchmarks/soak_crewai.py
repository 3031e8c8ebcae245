"""The soak's scenarios for CrewAI. Each run has a crew or Flow of its own, as CrewAI requires."""

import asyncio
import logging
import threading
from typing import Any

from crewai import Agent, BaseLLM, Crew, Task
from crewai.events.utils.console_formatter import set_suppress_console_output
from crewai.flow import Flow, and_, listen, router, start
from crewai.tools import tool
from crewai_core.lock_store import set_lock_backend
from soak_kit import (
    API,
    DB,
    SHORT,
    TRIAL,
    ahang,
    cancel_when_hanging,
    cross,
    fail,
    guard,
    hang,
    on_thread,
    scenario,
    stuck_listener,
)

import deadlockguard as dg

set_suppress_console_output(True)
logging.getLogger("crewai").setLevel(logging.CRITICAL)  # it logs each injected fault
# CrewAI's own lock on its storage is a file, which akickoff polls for with the event loop blocked.
STORAGE = threading.RLock()
set_lock_backend(lambda name, timeout: STORAGE)


async def kickoff(app):
    return await on_thread(app.kickoff)


async def kickoff_async(app):
    return await app.kickoff_async()


async def akickoff(app):
    return await app.akickoff()


async def akickoff_alone(app):
    """On a shared loop, one run's short timeout would report another for blocking that loop."""
    return await on_thread(asyncio.run, app.akickoff())


ASYNC = [kickoff_async, akickoff]
ALL = [kickoff, kickoff_async, akickoff_alone]
SOON = dg.Policy(timeout=SHORT, fallback=lambda: "fallback")
FALLS_BACK = dg.Policy(fallback=lambda: "fallback")


class Model(BaseLLM):
    """Gives `answer()`. With no answer, it uses the tool `work` until that has not said "again"."""

    answer: Any = None

    def call(self, messages, *args, **kwargs):
        if self.answer:
            return f"Final Answer: {self.answer()}"
        said = [message["content"] for message in messages if message["role"] == "assistant"]
        seen = said[-1].partition("Observation: ")[2].split()[0] if said else "again"
        if seen != "again":
            return f"Final Answer: {seen}"
        return f'Action: work\nAction Input: {{"page": {len(said) % 2}}}'  # CrewAI stops a repeat

    async def acall(self, messages, *args, **kwargs):
        return await asyncio.to_thread(self.call, messages)

    def get_input_tokens_count(self, *args, **kwargs):
        return 0

    def supports_function_calling(self):
        return False


def task(name, answer=None, work=None, **fields):
    tools = [tool("work")(documented(work))] if work else []
    model = Model(model="scripted", answer=answer)
    agent = Agent(
        role=f"{name}'s agent", goal="g", backstory="b", llm=model, tools=tools, cache=False
    )
    return Task(name=name, description=f"Do {name}.", expected_output="Text", agent=agent, **fields)


def documented(function):
    def work(page: int) -> str:
        """Does the work."""
        return function()

    return work


def crew(*tasks):
    return Crew(agents=[each.agent for each in tasks], tasks=tasks, cache=False)


async def outputs(go, app):
    return [each.raw for each in (await go(app)).tasks_output]


def produce():
    with API, DB:
        dg.provide("number", TRIAL.get().number)
    return "produced"


def consume():
    return "mine" if dg.wait_for("number") == TRIAL.get().number else "another's"


TEMPLATE = guard(crew(task("a", work=produce), task("b", consume)))


@scenario(1, ["produced", "mine"], ways=ALL)
async def healthy_crew(go):
    return await outputs(go, TEMPLATE.copy())


@scenario(0.3, ["produced", "b", "mine"], ways=ALL)
async def healthy_async_tasks(go):
    both = task("a", produce, async_execution=True), task("b", lambda: "b", async_execution=True)
    return await outputs(go, guard(crew(*both, task("c", consume))))


@scenario(0.2, ["fallback", "b"], "timeout: a", ways=ALL)
async def hung_model(go):
    return await outputs(go, guard(crew(task("a", hang), task("b", lambda: "b")), a=SOON))


@scenario(0.2, ["fallback"], "timeout: work", ways=ALL)
async def hung_tool(go):
    return await outputs(go, guard(crew(task("a", work=hang)), work=SOON))


@scenario(0.1, dg.StallError, "timeout: a", "timeout: a", ways=ALL)
async def hung_twice(go):
    return await go(guard(crew(task("a", hang)), a=dg.Policy(timeout=SHORT, retries=1)))


@scenario(0.1, ZeroDivisionError, "timeout: a", ways=ALL)
async def raising_fallback(go):
    policy = dg.Policy(timeout=SHORT, fallback=lambda: 1 / 0)
    return await go(guard(crew(task("a", hang)), a=policy))


@scenario(0.1, ["fallback"], "timeout: a", ways=ALL)
async def stuck_callback(go):
    app = dg.guard(crew(task("a", hang)), on_incident=stuck_listener(), per={"a": SOON})
    return await outputs(go, app)


@scenario(0.2, ["fallback", "done", "c"], "deadlock: work", ways=ALL)
async def deadlock(go):
    a = task("a", work=lambda: cross(0), async_execution=True)
    b = task("b", work=lambda: cross(1), async_execution=True)
    return await outputs(go, guard(crew(a, b, task("c", lambda: "c")), **{"a/work": FALLS_BACK}))


@scenario(0.1, dg.LivelockError, "livelock: None", "livelock: a's agent", ways=ALL)
async def livelock(go):
    return await go(guard(crew(task("a", work=lambda: "again")), a=dg.Policy(max_repeats=3)))


@scenario(0.1, dg.BudgetError, "budget: a's agent's model", ways=ALL)
async def spent_budget(go):
    return await go(dg.guard(crew(task("a", work=lambda: "again")), max_model_calls=2))


@scenario(0.1, ["work"], "timeout: work", ways=ALL)
async def tool_timeout(go):
    return await outputs(go, dg.guard(crew(task("a", work=hang)), tool_timeout=SHORT))


@scenario(0.1, KeyError, ways=ALL)
async def exception(go):
    return await go(guard(crew(task("a", lambda: fail(KeyError()))), a=FALLS_BACK))


def press_ctrl_c(output):
    fail(KeyboardInterrupt())


@scenario(0.1, KeyboardInterrupt)
def interrupt():
    return guard(crew(task("a", lambda: "a", callback=press_ctrl_c)), a=FALLS_BACK).kickoff()


@scenario(0.2, True, ways=ASYNC)
async def cancellation(go):
    return await cancel_when_hanging(go(guard(crew(task("a", work=hang)), a=FALLS_BACK)))


class Pipeline(Flow):
    """Two branches, a join and a router. A run puts its faults in the place of `steps`."""

    _skip_auto_memory = True
    steps: dict[str, Any] = {}  # noqa: RUF012

    def step(self, name):
        return self.steps.get(name, lambda: name)()

    @start()
    def a(self):
        return self.step("a")

    @start()
    def b(self):
        return self.step("b")

    @listen(and_(a, b))
    async def join(self):
        return await self.steps["join"]() if "join" in self.steps else "join"

    @router(join)
    def route(self):
        self.step("route")
        return "on"

    @listen("on")
    def end(self):
        return sorted(self.method_outputs)


def pipeline(**steps):
    return Pipeline(steps=steps, suppress_flow_events=True)


@scenario(1.5, ["join", "mine", "on", "produced"], ways=ALL)
async def healthy_flow(go):
    return await go(guard(pipeline(a=produce, b=consume)))


@scenario(0.2, ["b", "fallback", "join", "on"], "timeout: a", ways=ALL)
async def hung_method(go):
    return await go(guard(pipeline(a=hang), a=SOON))


@scenario(0.2, ["a", "b", "fallback", "on"], "timeout: join", ways=ALL)
async def hung_async_method(go):
    return await go(guard(pipeline(join=ahang), join=SOON))


@scenario(0.2, dg.StallError, "timeout: route", ways=ALL)
async def hung_router(go):
    return await go(guard(pipeline(route=hang), route=dg.Policy(timeout=SHORT)))


@scenario(0.2, ["done", "done", "join", "on"], "deadlock: a", ways=ALL)
async def flow_deadlock_retried(go):
    return await go(guard(pipeline(a=lambda: cross(0), b=lambda: cross(1)), a=dg.Policy(retries=1)))


@scenario(0.1, KeyError, ways=ALL)
async def flow_exception(go):
    return await go(guard(pipeline(a=lambda: fail(KeyError())), a=FALLS_BACK))


@scenario(0.2, True, ways=ASYNC)
async def flow_cancellation(go):
    return await cancel_when_hanging(go(guard(pipeline(a=hang), a=FALLS_BACK)))
