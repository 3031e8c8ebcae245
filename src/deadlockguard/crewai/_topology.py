"""Reads a CrewAI crew or Flow into a topology."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from enum import Enum
from typing import Any

from crewai import Crew, Process, Task
from crewai.agents.agent_builder.base_agent import BaseAgent
from crewai.flow.runtime import Flow
from crewai.tasks.conditional_task import ConditionalTask

from deadlockguard._model.topology import Habits, Topology
from deadlockguard._static.code import place_of
from deadlockguard._static.crews import CrewPlan, CrewTask, crew_topology
from deadlockguard._static.flows import FlowMethod, flow_topology
from deadlockguard._static.returns import Instance, Known, Vague, returned_by
from deadlockguard._static.uses import uses
from deadlockguard.crewai import _compat

_NAME_WORDS = 6
_LABEL = str | int | Enum | None
_ASKING = {"ask", "HumanFeedbackPending"}


def read(app: object) -> Topology | None:
    """Return the topology of a crew, Flow or agent, and None for anything else."""
    from deadlockguard.crewai._guards import guard_of  # The guard is built on this module.

    if isinstance(app, Crew):
        topology = read_crew(app)
    elif isinstance(app, BaseAgent):
        topology = Topology("dependencies", [])
    elif issubclass(app if isinstance(app, type) else type(app), Flow):
        topology = read_flow(app)
    else:
        return None
    if guard := guard_of(app):
        topology.allowed = guard.settings.allow
    return topology


def task_name(task: Task) -> str:
    """Return the task's name or, if it has none, the first words of its description."""
    if task.name and task.name != task.description:
        return task.name
    return " ".join(task.description.split(maxsplit=_NAME_WORDS)[:_NAME_WORDS])


def agents_of(crew: Crew) -> list[Any]:
    members = [*crew.agents, *(task.agent for task in crew.tasks), crew.manager_agent]
    return list({id(agent): agent for agent in members if agent is not None}.values())


def read_crew(crew: Crew) -> Topology:
    reads = {id(t): t.context if isinstance(t.context, list) else None for t in crew.tasks}
    outsiders = [t for context in reads.values() for t in context or () if id(t) not in reads]
    names = _distinct((id(task), task_name(task)) for task in [*crew.tasks, *outsiders])
    agents = {id(agent): agent for agent in agents_of(crew)}
    roles = _distinct((key, agent.role.strip()) for key, agent in agents.items())
    tasks: dict[int, CrewTask] = {}
    for task in crew.tasks:
        context = reads[id(task)]
        needed = [t for t in context or () if id(t) in reads or t.output is None]
        tasks.setdefault(
            id(task),
            CrewTask(
                names[id(task)],
                None if context is None else [names[id(t)] for t in needed],
                roles.get(id(task.agent)),
                bool(task.async_execution),
                isinstance(task, ConditionalTask),
                f"{task.description}\n\n{task.expected_output}",
            ),
        )
    prompts = {roles[key]: f"{a.role}\n\n{a.goal}\n\n{a.backstory}" for key, a in agents.items()}
    return crew_topology(CrewPlan([*tasks.values()], prompts, crew.process == Process.hierarchical))


def _distinct(named: Iterable[tuple[int, str]]) -> dict[int, str]:
    """Number the objects that share a name."""
    counts: Counter[str] = Counter()
    names = {}
    for key, name in dict(named).items():
        counts[name] += 1
        names[key] = name if counts[name] == 1 else f"{name} #{counts[name]}"
    return names


def read_flow(flow: Any) -> Topology:
    """Return the topology of a Flow class or instance."""
    cls = flow if isinstance(flow, type) else type(flow)
    definition = _compat.definition(flow)
    methods = [_read_method(cls, name, method) for name, method in definition.methods.items()]
    resumable = bool(definition.persist or (flow is not cls and flow.persistence))
    topology = flow_topology(methods, resumable)
    declared = topology.habits

    def habits(node: str) -> Habits:
        names, raises, reads_terminal = uses([_compat.flow_function(cls, node)], owner=cls)
        pauses = declared(node).pauses or reads_terminal or not names.isdisjoint(_ASKING)
        return Habits(pauses, raises=raises)

    topology.habits = habits
    return topology


def _read_method(cls: type, name: str, definition: Any) -> FlowMethod:
    function = _compat.flow_function(cls, name)
    feedback = definition.human_feedback
    method = FlowMethod(
        name,
        definition.start,
        definition.listen,
        definition.router,
        declared=tuple(definition.emit or ()),
        asks_person=feedback is not None,
        place=place_of(function),
    )
    if feedback and feedback.emit:
        return replace(method, returns=tuple(feedback.emit), read=True)
    if not definition.router:
        return method
    values = returned_by(function, [Known(Instance(cls)), Vague.ANYTHING])
    known = [v.value for v in values if isinstance(v, Known) and isinstance(v.value, _LABEL)]
    labels = [value.value if isinstance(value, Enum) else value for value in known]
    returns = tuple(None if label is None else str(label) for label in labels)
    return replace(method, returns=returns, read=len(known) == len(values) and feedback is None)
