"""Real crews and Flows, with a scripted model."""

import asyncio
import json
import sys
import threading
import traceback
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import pytest
from crewai import Agent, BaseLLM, Crew, Process, Task
from crewai.events import crewai_event_bus
from crewai.flow import Flow
from crewai.tools import tool

import deadlockguard as dg
from deadlockguard._core.runtime import runtime
from deadlockguard._waits import console
from deadlockguard.crewai import _capabilities, _compat
from tests.support import Unwakeable, spawn, until


def needs(capability):
    """Skip a test on a release of CrewAI for which this capability is off."""
    return pytest.mark.skipif(not capability.is_on, reason=f"{capability.name}: {capability.fault}")


def needs_feature(present, name):
    """Skip a test of something that this release of CrewAI does not have."""
    return pytest.mark.skipif(not present, reason=f"crewai {_compat.VERSION} has no {name}")


needs_flows = needs(_capabilities.FLOWS)
needs_native = needs_feature(_compat.find("AgentExecutor"), "native tool calls")
needs_akickoff = needs_feature(hasattr(Crew, "akickoff"), "akickoff")
needs_tool_failures = needs_feature(_compat.find("ToolFailure"), "ToolFailure")
# These are faults or gaps of CrewAI's own, in its earlier releases.
needs_revisions = needs_feature(
    hasattr(_compat.find("AgentExecutor"), "_invoke_loop"), "revision after a person's feedback"
)
AKICKOFF = pytest.param("akickoff", marks=needs_akickoff)
both_modes = pytest.mark.parametrize(
    "native", [pytest.param(False, id="text"), pytest.param(True, id="native", marks=needs_native)]
)
both_entries = pytest.mark.parametrize("entry", ["kickoff", AKICKOFF])


class Scripted(BaseLLM):
    """`script` is a list of replies, of which the last repeats, or a function of a call's number.

    A reply that is a function is called. `prompts` is shared with the copies that a crew makes.
    """

    script: Any = None
    prompts: Any = None
    native: bool = False

    def __init__(self, **fields):
        super().__init__(**fields)
        for name in ("script", "prompts", "native"):  # an older BaseLLM has no fields
            setattr(self, name, fields[name])

    def call(self, messages, *args, **kwargs):
        number = len(self.prompts)
        text = [messages] if isinstance(messages, str) else [m["content"] for m in messages]
        self.prompts.append("\n".join(map(str, text)))
        if hasattr(self, "_track_token_usage_internal"):  # one test takes this name away
            self._track_token_usage_internal({"prompt_tokens": 7, "completion_tokens": 3})
        script = self.script
        reply = script(number) if callable(script) else script[min(number, len(script) - 1)]
        return reply() if callable(reply) else reply

    if _compat.RELEASE < (1, 14):  # A later BaseLLM does this itself.

        async def acall(self, *args, **kwargs):
            return await asyncio.to_thread(self.call, *args, **kwargs)

    def supports_function_calling(self):
        return self.native

    def get_context_window_size(self):
        return 10_000_000


def llm(script=None, native=False):
    return Scripted(model="scripted", script=script or [final("ok")], prompts=[], native=native)


def final(text):
    return f"Thought: done\nFinal Answer: {text}"


def act(name, native=False, **arguments):
    if native:
        return together((name, arguments))
    return f"Thought: go\nAction: {name}\nAction Input: {json.dumps(arguments)}"


def together(*calls):
    return [
        {"id": f"c{i}", "type": "function", "function": {"name": n, "arguments": json.dumps(a)}}
        for i, (n, a) in enumerate(calls)
    ]


def delegate(to, what="help", native=False):
    return act("delegate_work_to_coworker", native, task=what, context="c", coworker=to)


def agent(role, script=None, native=False, **fields):
    return Agent(role=role, goal="g", backstory="b", llm=llm(script, native), **fields)


def task(name, who=None, **fields):
    return Task(name=name, description=f"Do {name}.", expected_output="text", agent=who, **fields)


def crew(*tasks, cls=Crew, others=(), **fields):
    agents = {id(a): a for a in [*(t.agent for t in tasks if t.agent), *others]}
    return cls(agents=list(agents.values()), tasks=list(tasks), **fields)


def managed(manager, workers, *tasks, **fields):
    tasks = list(tasks) or [task("job")]
    return Crew(
        agents=workers, tasks=tasks, process=Process.hierarchical, manager_agent=manager, **fields
    )


def as_tool(function, name="work"):
    """A tool that calls `function` with no arguments."""

    @tool(name)
    def made(x: str = "") -> str:
        """Does the work."""
        return function()

    return made


def using(function, role="a", name="work", native=False, **fields):
    """An agent that calls one tool, and then answers."""
    script = [act(name, native, x="1"), "done" if native else final("done")]
    return agent(role, script, native, tools=[as_tool(function, name)], **fields)


def flow(base=Flow, **methods):
    """A Flow class. Each keyword is a method: its decorator, and its body or its result."""
    names = {"__module__": __name__, "_skip_auto_memory": True}
    for name, (decorate, body) in methods.items():
        names[name] = decorate(method(name, body))
    return type(Flow)("F", (base,), names)


def method(name, body):
    def sync(self):
        return body() if callable(body) else body

    async def awaiting(self):
        return await body()

    made = awaiting if asyncio.iscoroutinefunction(body) else sync
    made.__name__ = name
    return made


def crossing(db, api, runs):
    both_hold = threading.Barrier(2, timeout=20)

    def read():
        runs.append("read")
        with db:
            both_hold.wait()
            with api:
                return "was read"

    def write():
        runs.append("write")
        with api:
            both_hold.wait()
            with db:
                return "written"

    return read, write


def last_task():
    return task("last", agent("closer"))


def prompts(who):
    return who.llm.prompts


def outcomes(run):
    return [(incident.kind, incident.action) for incident in run.incidents]


class Stuck:
    """A call that blocks until it is released, and that a stop cannot unwind."""

    def __init__(self):
        self.calls = 0
        self._threads = []
        self._stuck_for_good = dg.stuck_threads()  # in the deadlocks of earlier tests
        self._released = Unwakeable()

    def __call__(self, *ignored):
        self._threads.append(threading.current_thread())
        self.calls += 1
        self._released.wait()
        return final("late")

    def release(self):
        """Let the abandoned work go on, and return once it has ended."""
        self._released.set()
        until(lambda: dg.stuck_threads() <= self._stuck_for_good)
        until(lambda: not any(map(is_in_crewai, self._threads)))
        getattr(crewai_event_bus, "flush", str)()


def is_in_crewai(thread):
    frame = sys._current_frames().get(thread.ident)
    frames = traceback.walk_stack(frame) if frame and thread.is_alive() else ()
    return any("site-packages/crewai/" in each.f_code.co_filename for each, _ in frames)


def past_deadline(clock, stuck, kickoff, times=1):
    """Run `kickoff`, and let 100 s pass each time that it has got stuck."""
    before = stuck.calls
    future = spawn(kickoff)
    for count in range(1, times + 1):
        until(lambda: stuck.calls >= before + count or future.done())  # noqa: B023
        clock.advance(100)
    return future.result(20)


@contextmanager
def recorded_events():
    """Collect the events that are emitted in this context, as they are emitted."""
    seen, recording = [], ContextVar("recording", default=False)

    def emit(source, event):
        future = type(crewai_event_bus).emit(crewai_event_bus, source, event)
        if recording.get():
            seen.append(event)
        return future

    recording.set(True)
    crewai_event_bus.emit = emit
    try:
        yield seen
    finally:
        del crewai_event_bus.emit


def is_nobody_reading():
    return not runtime.part(console._Console).turn.locked()


def fail(*ignored):
    raise ValueError("the user's own error")
