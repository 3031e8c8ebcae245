"""Reads a CrewAI crew or Flow into a topology.

It needs none of the adapter's capabilities, so it also reads the Flows that cannot be guarded.
Names and prompts are read as they were written, before a kickoff's inputs were filled in, because
findings quote them and are logged.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from enum import Enum
from typing import Any

from crewai import Crew, Process
from crewai.tasks.conditional_task import ConditionalTask

from deadlockguard._model.topology import Habits, Topology
from deadlockguard._static.code import place_of
from deadlockguard._static.crews import CrewLayout, CrewTask, crew_topology
from deadlockguard._static.flows import Condition, FlowMethod, flow_topology
from deadlockguard._static.returns import Instance, Known, Vague, returned_by
from deadlockguard._static.uses import uses
from deadlockguard.crewai._attached import guard_of
from deadlockguard.crewai._compat import BaseAgent, Flow, flow_function
from deadlockguard.crewai._names import agents_of, name_of

_LABEL = str | int | Enum | None
_ASKING = {"ask", "HumanFeedbackPending"}


def read(app: object) -> Topology | None:
    """Return the topology of a crew, Flow or agent, and None for anything else."""
    if isinstance(app, Crew):
        topology = read_crew(app)
    elif isinstance(app, BaseAgent):
        topology = Topology("dependencies", [])
    elif hasattr(app, "flow_definition") or Flow in _class_of(app).__mro__:
        topology = read_flow(app)
    else:
        return None
    if guard := guard_of(app):
        topology.allowed = guard.settings.allow
    return topology


def _class_of(app: object) -> type:
    return app if isinstance(app, type) else type(app)


def _prompt(member: object, *fields: str) -> str:
    written = (getattr(member, f"_original_{f}", None) or getattr(member, f) for f in fields)
    return "\n\n".join(map(str, written))


def read_crew(crew: Crew) -> Topology:
    reads = {id(t): t.context if isinstance(t.context, list) else None for t in crew.tasks}
    outsiders = [t for context in reads.values() for t in context or () if id(t) not in reads]
    names = _distinct((id(task), name_of(task)) for task in [*crew.tasks, *outsiders])
    agents = {id(agent): agent for agent in agents_of(crew)}
    roles = _distinct((key, name_of(agent)) for key, agent in agents.items())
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
                _prompt(task, "description", "expected_output"),
            ),
        )
    prompts = {roles[key]: _prompt(a, "role", "goal", "backstory") for key, a in agents.items()}
    return crew_topology(
        CrewLayout([*tasks.values()], prompts, crew.process == Process.hierarchical)
    )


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
    cls: Any = _class_of(flow)
    if hasattr(cls, "flow_definition"):
        # An instance that was made from a file has a definition of its own.
        definition = (
            flow is not cls and getattr(flow, "_definition", None)
        ) or cls.flow_definition()
        declared, persists = _defined_methods(definition), bool(definition.persist)
    else:
        declared, persists = _registered_methods(cls), False
    stored = getattr(flow, "persistence", None) or getattr(flow, "_persistence", None)
    topology = flow_topology(
        [_with_code(cls, method) for method in declared],
        resumable=persists or (flow is not cls and bool(stored)),
        or_fires_once=hasattr(cls, "flow_definition") or hasattr(cls, "_clear_or_listeners"),
    )
    topology.drops_triggers = not hasattr(cls, "flow_definition")
    known = topology.habits

    def habits(node: str) -> Habits:
        names, raises, reads_terminal, _ = uses([flow_function(cls, node)], owner=cls)
        pauses = known(node).pauses or reads_terminal or not names.isdisjoint(_ASKING)
        return Habits(pauses, raises=raises)

    topology.habits = habits
    return topology


def _defined_methods(definition: Any) -> Iterator[FlowMethod]:
    for name, method in definition.methods.items():
        feedback = method.human_feedback
        yield FlowMethod(
            name,
            method.start,
            method.listen,
            method.router,
            returns=tuple((feedback and feedback.emit) or ()),
            declared=tuple(method.emit or ()),
            asks_person=feedback is not None,
        )


def _registered_methods(cls: Any) -> Iterator[FlowMethod]:
    """Read the tables in which a Flow class kept its methods until late in CrewAI 1.14."""
    for name in dict.fromkeys([*cls._start_methods, *cls._listeners]):
        feedback = getattr(getattr(cls, name, None), "__human_feedback_config__", None)
        condition = _condition(cls._listeners[name]) if name in cls._listeners else None
        is_start = name in cls._start_methods
        yield FlowMethod(
            name,
            (condition or True) if is_start else None,
            None if is_start else condition,
            name in cls._routers,
            returns=tuple((feedback and feedback.emit) or ()),
            asks_person=feedback is not None,
            # The earliest of these releases runs every start at the kickoff.
            may_start=is_start,
        )


def _condition(old: Any) -> Condition:
    """Such a table holds a name, a pair of "AND" or "OR" and names, or a dict that may nest."""
    if isinstance(old, str):
        return str(old)
    kind, parts = (
        (old["type"], old.get("conditions") or old["methods"]) if type(old) is dict else old
    )
    return _condition(parts[0]) if len(parts) == 1 else {kind.lower(): [*map(_condition, parts)]}


def _with_code(cls: type, method: FlowMethod) -> FlowMethod:
    """Add where the method is written and, for a router, the labels that its code returns."""
    function = flow_function(cls, method.name)
    method = replace(method, place=place_of(function))
    if method.returns:  # A person's feedback picks one of these.
        return replace(method, read=True)
    if not method.is_router:
        return method
    values = returned_by(function, [Known(Instance(cls)), Vague.ANYTHING])
    known = [v.value for v in values if isinstance(v, Known) and isinstance(v.value, _LABEL)]
    labels = [value.value if isinstance(value, Enum) else value for value in known]
    returns = tuple(None if label is None else str(label) for label in labels)
    return replace(
        method, returns=returns, read=len(known) == len(values) and not method.asks_person
    )
