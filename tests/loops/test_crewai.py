import json
from typing import Any

import pytest
from crewai import Agent, BaseLLM, Crew, Process, Task
from crewai.events.types.llm_events import LLMCallType
from crewai.flow import Flow, listen, or_, router, start
from crewai.llms.base_llm import llm_call_context
from crewai.tools import tool

import deadlockguard as dg
from tests.loops.talk import outcomes, prose

DONE = "Thought: done\nFinal Answer: done"
LAPS = 12


@pytest.fixture(autouse=True)
def still_clock(clock):
    """No step seems to sleep, however busy the machine is."""


class Scripted(BaseLLM):
    script: Any = None
    prompts: Any = None
    native: bool = False

    def call(self, messages, *args, **kwargs):
        self.prompts.append(str(messages))
        with llm_call_context():  # the events that CrewAI's own providers send
            self._emit_call_started_event(messages)
            reply = self.script(len(self.prompts) - 1)
            self._emit_call_completed_event(reply, LLMCallType.LLM_CALL)
        return reply

    def supports_function_calling(self):
        return self.native

    def get_context_window_size(self):
        return 10_000_000


def llm(script=lambda n: DONE, native=False):
    return Scripted(model="scripted", script=script, prompts=[], native=native)


def act(name, native=False, **arguments):
    text = json.dumps(arguments)
    if native:
        return [{"id": "c", "type": "function", "function": {"name": name, "arguments": text}}]
    return f"Thought: go\nAction: {name}\nAction Input: {text}"


def agent(model, *tools, role="a"):
    settings = {"llm": model, "tools": list(tools), "max_iter": 200, "cache": False}
    return Agent(role=role, goal="g", backstory="b", **settings)


def task(who=None):
    return Task(name="work", description="Do it.", expected_output="text", agent=who)


def crew(model, *tools):
    who = agent(model, *tools)
    return Crew(agents=[who], tasks=[task(who)], cache=False)


@tool("echo")
def echo(x: str) -> str:
    """Echo."""
    return x


def alternating(native=False):
    return llm(lambda n: act("echo", native, x="ab"[n % 2]), native)


@pytest.mark.parametrize("native", [False, True])
def test_alternating_tool_calls_are_stopped(native):
    model = alternating(native)
    with dg.run() as run, pytest.raises(dg.LivelockError, match=r"5 laps: a called echo"):
        dg.guard(crew(model, echo), max_repeats=5).kickoff()
    assert outcomes(run) == [("livelock", "corrected"), ("livelock", "raised")]
    assert len(model.prompts) == 6
    assert ["You called echo" in prompt for prompt in model.prompts].count(True) == 1


@pytest.mark.parametrize("key", ["work", "a", None])
def test_a_loop_takes_the_tasks_fallback(key):
    model, own = alternating(), {"max_repeats": 3, "fallback": lambda: "partial"}
    settings = {"per": {key: dg.Policy(**own)}} if key else own
    assert "partial" in dg.guard(crew(model, echo), **settings).kickoff().raw
    assert len(model.prompts) < 15


def managed(work):
    def script(n):
        order = {"task": work(n), "context": "c", "coworker": "w"}
        return act("delegate_work_to_coworker", **order) if n < LAPS else DONE

    manager = agent(llm(script), role="manager")
    return Crew(
        agents=[agent(llm(), role="w")],
        tasks=[task()],
        process=Process.hierarchical,
        manager_agent=manager,
        cache=False,
    )


def test_a_manager_that_delegates_the_same_work_is_stopped():
    with pytest.raises(dg.LivelockError, match="manager → w → manager, 3 laps"):
        dg.guard(managed(lambda n: ("write", "check")[n % 2]), max_repeats=3).kickoff()


@pytest.mark.parametrize(
    ("work", "expected"),
    [(prose, []), (lambda n: f"Redo it, attempt {n}", [("livelock", "reported")])],
)
def test_a_manager_whose_orders_differ_goes_on(work, expected):
    with dg.run() as run:
        assert dg.guard(managed(work), max_repeats=3).kickoff().raw == "done"
    assert outcomes(run) == expected


def nesting_crews(**settings):
    @tool("ask")
    def ask(x: str) -> str:
        """Ask a fresh crew."""
        return kick_off().raw

    def kick_off():
        model = llm(lambda n: DONE if n else act("ask", x="1"))
        return dg.guard(crew(model, ask), **settings).kickoff()

    return kick_off


def test_a_crew_that_starts_itself_is_stopped():
    with pytest.raises(dg.LivelockError, match="nested in itself 3 times"):
        nesting_crews(max_repeats=3)()


def test_crews_nested_until_crewai_gives_up_are_not_silent():
    with dg.run() as run:
        nesting_crews()()
    assert "nested in itself" in run.incidents[0].detail


def test_paging_goes_on():
    model = llm(lambda n: act("echo", x=f"page {n}") if n < LAPS else DONE)
    with dg.run() as run:
        assert dg.guard(crew(model, echo), max_repeats=3).kickoff().raw == "done"
    assert outcomes(run) == []


def test_polling_goes_on(clock):
    @tool("status")
    def status(x: str) -> str:
        """Wait, then look."""
        clock.advance(2)
        return "pending"

    model = llm(lambda n: act("status", x="ab"[n % 2]) if n < LAPS else DONE)
    with dg.run() as run:
        assert dg.guard(crew(model, status), max_repeats=3).kickoff().raw == "done"
    assert outcomes(run) == []


def test_many_tasks_that_are_alike_are_no_loop():
    who = agent(llm())
    tasks = [task(who) for _ in range(6)]
    for each in tasks:
        each.context = []
    with dg.run() as run:
        dg.guard(Crew(agents=[who], tasks=tasks), max_repeats=2).kickoff()
    assert outcomes(run) == []


def test_max_steps_counts_tool_calls():
    model = llm(lambda n: act("echo", x=f"page {n}"))
    with pytest.raises(dg.LivelockError, match="max_steps=6"):
        dg.guard(crew(model, echo), max_steps=6).kickoff()


def test_an_agent_that_rewords_its_search_is_corrected():
    @tool("search")
    def search(x: str) -> str:
        """Search."""
        return "No results"

    def script(n):
        if "state an assumption" in searcher.prompts[-1]:
            return DONE
        return act("search", x=f"founder of the Acme company {prose(n, 1)}")

    searcher = llm(script)
    with dg.run() as run:
        assert dg.guard(crew(searcher, search)).kickoff().raw == "done"
    assert outcomes(run) == [("livelock", "corrected")]


def test_max_iter_ends_a_loop_first():
    model = llm(lambda n: DONE if n >= 5 else act("echo", x="same"))
    team = crew(model, echo)
    team.agents[0].max_iter = 5
    with dg.run() as run:
        dg.guard(team).kickoff()
    assert outcomes(run) == [("livelock", "reported")]
    assert "a called echo" in run.incidents[0].detail
    assert "raise" not in run.incidents[0].fix


def test_the_answer_that_max_iter_forces_is_not_stopped():
    @tool("search")
    def search(x: str) -> str:
        """Search."""
        return "No results"

    team = crew(llm(lambda n: DONE if n >= 6 else act("search", x=prose(n, 1))), search)
    team.agents[0].max_iter = 6
    with dg.run() as run:
        assert dg.guard(team, max_repeats=6).kickoff().raw == "done"
    assert outcomes(run) == [("livelock", "corrected")]


@pytest.mark.parametrize(("retries", "last"), [(3, "reported"), (50, "raised")])
def test_a_guardrail_that_rejects_the_same_answer(retries, last):
    def needs_sources(output):
        return False, "Cite your sources."

    who = agent(llm())
    work = Task(
        description="Do it.",
        expected_output="text",
        agent=who,
        guardrail=needs_sources,
        guardrail_max_retries=retries,
    )
    with dg.run() as run, pytest.raises(Exception, match=r"guardrail|Livelock"):
        dg.guard(Crew(agents=[who], tasks=[work]), max_repeats=10).kickoff()
    assert outcomes(run)[-1] == ("livelock", last)
    assert "rejected the same answer" in run.incidents[-1].detail


def looping_flow(work, is_done=lambda flow: False):
    class Looping(Flow):
        @start()
        def begin(self):
            self.state["items"] = list(range(LAPS))

        @listen(or_("begin", "again"))
        def write(self):
            return work(self)

        @router(write)
        def check(self):
            return "end" if is_done(self) else "again"

        @listen("end")
        def finish(self):
            return "finished"

    return Looping()


@pytest.mark.parametrize("through", ["crew", "agent", "model"])
def test_a_flow_that_pays_for_identical_laps_is_stopped(through):
    model = llm()
    work = {
        "crew": lambda flow: crew(model).kickoff(),
        "agent": lambda flow: agent(model).kickoff("Do it.").raw,
        "model": lambda flow: model.call("Do it."),
    }[through]
    with pytest.raises(dg.LivelockError, match="write → check → write, 5 laps"):
        dg.guard(looping_flow(work), max_repeats=5).kickoff()
    assert len(model.prompts) in (5, 6)


def test_a_flow_that_collects_votes_is_only_reported():
    def vote(flow):
        flow.state.setdefault("votes", []).append(model.call("Is it safe?"))

    model = llm()
    flow = looping_flow(vote, lambda flow: len(flow.state["votes"]) == LAPS)
    with dg.run() as run:
        assert dg.guard(flow, max_repeats=3).kickoff() == "finished"
    assert outcomes(run) == [("livelock", "reported")]


def test_a_flow_with_no_model_is_named_and_runs_into_crewais_limit():
    with dg.run() as run, pytest.raises(RecursionError):
        dg.guard(looping_flow(lambda flow: "same")).kickoff()
    assert [incident.detail for incident in run.incidents] == ["25 laps with no model call"]


def test_a_flow_that_loops_back_to_its_start_is_stopped():
    class Restarting(Flow):
        @start("again")
        def begin(self):
            return crew(llm()).kickoff().raw

        @router(begin)
        def check(self):
            return "again"

    with pytest.raises(dg.LivelockError, match="begin → check → begin"):
        dg.guard(Restarting(), max_repeats=3, allow=["endless-loop"]).kickoff()


def test_a_flow_that_progresses_only_in_its_state_goes_on():
    def work(flow):
        flow.state["items"].pop()
        crew(llm()).kickoff()

    with dg.run() as run:
        flow = dg.guard(looping_flow(work, lambda flow: not flow.state["items"]), max_repeats=3)
        assert flow.kickoff() == "finished"
    assert outcomes(run) == []
