"""Each rule on real crews and Flows."""

import asyncio
from enum import Enum
from typing import Literal

import pytest
from crewai import Agent, BaseLLM, Crew, Process, Task, TaskOutput
from crewai.flow import Flow, and_, listen, or_, persist, router, start

from deadlockguard import guard
from deadlockguard._api.validation import validate
from deadlockguard.crewai._topology import read_flow
from tests.static.findings import found
from tests.static.flows import flow, flow_of, step

DESCRIBES_FLOWS = hasattr(Flow, "flow_definition")
OR_FIRES_ONCE = DESCRIBES_FLOWS or hasattr(Flow, "_clear_or_listeners")
from_1_15 = pytest.mark.skipif(not hasattr(Flow, "from_declaration"), reason="needs CrewAI 1.15")


class Silent(BaseLLM):
    def call(self, *args, **kwargs):
        raise AssertionError("validation called a model")


def agent(role, backstory="b"):
    return Agent(role=role, goal="g", backstory=backstory, llm=Silent(model="silent"))


def task(name, who=None, **fields):
    return Task(name=name, description="d", expected_output="e", agent=who or agent(name), **fields)


def crew(*tasks, **fields):
    return Crew(agents=list({id(t.agent): t.agent for t in tasks}.values()), tasks=tasks, **fields)


@pytest.fixture
def abc():
    tasks = task("a"), task("b"), task("c")
    return crew(*tasks), *tasks


def test_a_healthy_crew(abc):
    team, a, b, c = abc
    c.context = [a, b]
    assert found(team) == found(team, acyclic=True) == found(a.agent) == []


def test_a_context_cycle(abc):
    team, a, b, c = abc
    a.context, b.context = [b], [a]
    assert found(team) == ["error wait-cycle: a b"]
    a.context, b.context, c.context = [], [b], [b]
    assert found(team) == ["error wait-cycle: b"]


def test_reading_a_later_task(abc):
    team, a, b, _ = abc
    a.context = [b]
    assert found(team) == ["error missing-context: a b", "error wait-cycle: a b"]
    b.context = []
    assert found(team) == ["error missing-context: a b"]


def test_an_outside_task_must_have_output(abc):
    team, a, *_ = abc
    a.context = [outsider := task("outsider")]
    assert found(team) == ["error missing-context: a outsider"]
    outsider.output = TaskOutput(description="d", agent="x", raw="done")
    assert found(team) == []


def test_async_tasks_do_not_wait_for_each_other(abc):
    team, a, b, c = abc
    a.async_execution = b.async_execution = True
    c.context = [a, b]
    assert found(team) == []
    b.context = [a]
    assert found(team) == ["error missing-context: b a"]


def test_async_tasks_that_share_an_agent():
    def team(first, second, **fields):
        tasks = [task(n, who, async_execution=True) for n, who in [("a", first), ("b", second)]]
        return crew(*tasks, task("z"), task("c", first, async_execution=True), **fields)

    one, twin = agent("same"), agent("same")
    assert found(team(one, one)) == ["warning agent-collision: a b"]
    assert found(team(one, twin)) == []
    managed = team(one, twin, process=Process.hierarchical, manager_llm=Silent(model="silent"))
    assert found(managed) == ["warning agent-collision: a b"]


def test_tasks_without_names_are_told_apart():
    who = agent("writer")
    first, second = (Task(description="Write it", expected_output="e", agent=who) for _ in "12")
    team = crew(first, second)
    second.context = [first]
    assert found(team) == []
    first.context = [second]
    assert validate(team).errors[0].nodes == ["Write it", "Write it #2"]


def test_prompts_are_linted():
    reviewer = agent("reviewer", "Do not start until the researcher has sent you the sources.")
    researcher = agent("researcher", "Wait for the reviewer's approval before you do anything.")
    (finding,) = validate(crew(task("a", researcher), task("b", reviewer))).findings
    assert (finding.rule, sorted(finding.nodes)) == (
        "prompt-wait-cycle",
        ["researcher", "reviewer"],
    )


def test_a_finding_holds_no_input_of_a_kickoff():
    reviewer = agent("reviewer of {who}", "Do not start until the researcher has found {who}.")
    researcher = agent("researcher", "Wait for the reviewer's approval before you call {who}.")
    team = crew(task("a", researcher), task("b", reviewer))
    team._interpolate_inputs({"who": "SECRET"})
    (finding,) = validate(team).findings
    assert "{who}" in finding.message and "SECRET" not in repr(finding)


def yes_or_no(self):
    return "yes" if self.state["ok"] else "no"


def again_or_done(self):
    return "done" if self.state["ok"] else "again"


def hidden(self):
    return self.state["label"]


def typed(self) -> Literal["yes", "no"]:
    return self.state["label"]


def asking(self):
    self.ask("More?")
    return "again"


BRANCHES = {"s": None, "a": "yes", "b": "no"}
LOOP = {"s": None, "w": or_("s", "again")}
FLOWS = {
    "and_ over exclusive branches": (
        flow(**BRANCHES, r=("s", yes_or_no), j=and_("a", "b")),
        ["error dead-join: j a b"],
    ),
    "and_ over exclusive labels": (
        flow(s=None, r=("s", yes_or_no), j=and_("yes", "no")),
        ["error dead-join: j"],
    ),
    "and_ over a label never sent": (
        flow(**BRANCHES, r=("s", "yes"), j=and_("a", "b")),
        ["error dead-join: j b", "warning unreachable: b"],
    ),
    "and_ over declared labels": (
        flow(**BRANCHES, r=("s", typed), j=and_("a", "b")),
        ["error dead-join: j a b"],
    ),
    "the same, with a label that may be undeclared": (
        flow(**BRANCHES, r=("s", typed), j=and_("a", "b"), other="maybe"),
        ["warning unreachable: other", "warning dead-join: j a b"],
    ),
    "and_ after an unreadable router": (flow(**BRANCHES, r=("s", hidden), j=and_("a", "b")), []),
    "or_ over exclusive branches": (flow(**BRANCHES, r=("s", yes_or_no), j=or_("a", "b")), []),
    "or_ inside and_": (
        flow(**BRANCHES, r=("s", yes_or_no), p="s", j=and_("p", or_("a", "b"))),
        [],
    ),
    "a dead and_ inside a live or_": (
        flow(**BRANCHES, r=("s", yes_or_no), j=or_("a", and_("a", "b"))),
        ["warning dead-join: j a b"],
    ),
    "mutual and_": (
        flow(s=None, a=and_("s", "b"), b=and_("s", "a"), after="b"),
        ["error wait-cycle: a b"],
    ),
    "no start": (flow(a="b", b="a"), ["error wait-cycle: a b"]),
    "mistyped label": (
        flow(s=None, r=("s", "aproved"), a="approved"),
        ["warning unknown-target: r", "warning unreachable: a"],
    ),
    "label from a plain listener": (
        flow_of(
            s=start()(step("s")), a=listen("s")(step("a", "next")), b=listen("next")(step("b"))
        ),
        ["warning unreachable: b"],
    ),
    "or_ listeners in a cycle": (
        flow(s=None, a=or_("s", "b"), b="a"),
        ["warning unreachable: a b" if OR_FIRES_ONCE else "error endless-loop: a b"],
    ),
    "router loop": (flow(**LOOP, r=("w", "again")), ["error endless-loop: w r"]),
    "router loop to a start": (
        flow_of(s=start("again")(step("s")), r=router("s")(step("r", "again"))),
        ["error endless-loop: s r"],
    ),
    "router loop with an exit": (flow(**LOOP, r=("w", again_or_done), end="done"), []),
    "router loop that asks": (flow(**LOOP, r=("w", asking)), []),
    "label that is a method's name": (
        flow(s=None, w="s", r=("w", again_or_done), again="done", x="again"),
        [],
    ),
    "sibling routers": (
        flow(s=None, r1=("s", "l"), r2=("s", "r"), l2=("l", "ld"), rr=("r", "rd"), x="ld", y="rd"),
        ["warning unreachable: l2 r1"],
    ),
    "router heard by its name": (flow(s=None, r=("s", "ok"), after="r"), []),
    "uneven or_": (flow(s=None, a="s", b="s", c="b", j=or_("a", "c")), []),
}


@pytest.mark.parametrize("name", FLOWS)
def test_flow_class_and_instance(name):
    cls, expected = FLOWS[name]
    if "declared" in name and not DESCRIBES_FLOWS:
        expected = []  # This release takes no notice of a router's annotation.
    if not DESCRIBES_FLOWS:
        expected = [line.replace("error endless-loop", "warning endless-loop") for line in expected]
    assert found(cls) == found(cls()) == expected


class Verdict(Enum):
    GOOD = "good"
    BAD = "bad"


def test_feedback_enums_and_helpers_are_read():
    human_feedback = pytest.importorskip("crewai.flow.human_feedback").human_feedback

    class Review(Flow):
        @start("rejected")
        @human_feedback(message="ok?", emit=["approved", "rejected"], llm=Silent(model="silent"))
        def draft(self):
            return "text"

        @router("approved")
        async def grade(self):
            return self.pick(Verdict.GOOD, Verdict.BAD)

        def pick(self, good, bad):
            return good if self.state["ok"] else bad

        @listen(or_("good", "bad"))
        def publish(self): ...

    assert found(Review) == []
    topology = read_flow(Review)
    assert topology.routed == {"draft", "grade"}
    assert topology.may_run_after(["grade"]) == {"publish"}


@from_1_15
def test_a_loop_that_uses_its_state_and_may_be_persisted():
    def counting():
        class Counting(Flow):
            @start("again")
            def count(self):
                self.state["n"] = self.state.get("n", 0) + 1

            @router(count)
            def decide(self):
                return "again"

        return Counting

    assert found(counting()) == ["error endless-loop: count decide"]
    assert found(persist()(counting())) == ["warning endless-loop: count decide"]


@from_1_15
def test_a_declarative_flow_instance():
    do = {"call": "expression", "expr": "1"}
    methods = {"s": {"start": True}, "a": {"listen": {"and": ["s", "b"]}}, "b": {"listen": "a"}}
    contents = {"name": "f", "methods": {name: {**m, "do": do} for name, m in methods.items()}}
    assert found(Flow.from_declaration(contents=contents)) == ["error wait-cycle: a b"]


@from_1_15
def test_a_guard_s_own_allow_holds():
    assert found(guard(FLOWS["router loop"][0](), allow=["endless-loop"])) == []


def test_a_task_is_no_app():
    with pytest.raises(TypeError, match="Cannot validate a Task"):
        validate(task("a"))


@from_1_15
def test_a_loop_that_a_race_cancels_is_no_error():
    polled = asyncio.Event()

    class Racing(Flow):
        @start()
        def begin(self):
            pass

        @listen(begin)
        def watch(self):
            pass

        @router(or_(watch, "again"))
        async def poll(self):
            polled.set()
            await asyncio.sleep(0.05)
            return "again"

        @listen(begin)
        async def work(self):
            await polled.wait()

        @listen(or_(watch, work))
        def report(self):
            pass

    assert found(Racing) == ["warning endless-loop: poll"]
    assert "race" in validate(Racing).warnings[0].message
    Racing().kickoff()


@from_1_15
def test_branches_that_exclude_each_other_do_not_race():
    def pick(self):
        return "left" if self.state["n"] else "right"

    branches = {"s": None, "pick": ("s", pick), "a": "left", "b": "right", "c": or_("a", "b")}
    assert found(flow(**branches, r=(or_("c", "again"), "again"))) == ["error endless-loop: r"]
