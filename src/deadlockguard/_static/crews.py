"""The rules for a crew's list of tasks, whether it came from objects or from config files."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import lru_cache

from deadlockguard._model.findings import Finding, Level, listed
from deadlockguard._model.graphs import loops
from deadlockguard._model.topology import Place, Topology, of_dependencies


@dataclass(frozen=True)
class CrewTask:
    name: str
    context: list[str] | None
    """It reads these tasks. None means those before it."""
    agent: str | None = None
    is_async: bool = False
    is_conditional: bool = False
    text: str = ""
    place: Place | None = None


@dataclass(frozen=True)
class CrewLayout:
    tasks: list[CrewTask]
    agents: dict[str, str] = field(default_factory=dict)
    """Each agent's role, goal and backstory."""
    hierarchical: bool = False
    settled: bool = True
    """The order and the names are final. Otherwise code that was not read may override them."""
    agent_places: dict[str, Place] = field(default_factory=dict)


def crew_topology(crew: CrewLayout) -> Topology:
    places = {task.name: task.place for task in crew.tasks}
    explicit = {task.name: [n for n in task.context or () if n in places] for task in crew.tasks}
    topology = of_dependencies(explicit | _implicit_contexts(crew) if crew.settled else explicit)
    topology.place = places.get
    in_cycle = {name for loop in loops(explicit) for name in loop}
    topology.findings += _missing_contexts(crew, topology, in_cycle)
    topology.findings += _collisions(crew, topology)
    topology.findings += _prompt_cycles(crew)
    return topology


def _implicit_contexts(crew: CrewLayout) -> dict[str, list[str]]:
    """A sync task reads all before it. Those since the last such task stand for the rest."""
    needs = {}
    recent: list[str] = []
    for task in crew.tasks:
        if task.context is None and not task.is_async:
            needs[task.name], recent = recent, []
        recent.append(task.name)
    return needs


def _async_groups(crew: CrewLayout) -> list[list[CrewTask]]:
    """Return the sets of tasks that run at once. A sync or conditional task waits for them."""
    groups: list[list[CrewTask]] = [[]]
    for task in crew.tasks:
        if task.is_conditional or not task.is_async:
            groups.append([])
        if task.is_async:
            groups[-1].append(task)
    return groups


def _missing_contexts(
    crew: CrewLayout, topology: Topology, in_cycle: set[str]
) -> Iterator[Finding]:
    position = {task.name: index for index, task in enumerate(crew.tasks)}
    group = {task.name: i for i, tasks in enumerate(_async_groups(crew)) for task in tasks}
    level: Level = "error" if crew.settled else "warning"
    hedge = "" if crew.settled else ", unless the crew's Python code says otherwise"
    for index, task in enumerate(crew.tasks):
        for read in dict.fromkeys(task.context or ()):
            if read not in position:
                fault = "is not a task of this crew"
                fix = (
                    f"Add {read} to the crew before {task.name}, run its own crew first, or take "
                    "it out of the context."
                )
            elif task.name in in_cycle and read in in_cycle:
                continue
            elif position[read] > index:
                fault, fix = "runs later", f"Put {read} before {task.name}."
            elif read in group and group[read] == group.get(task.name):
                fault = "runs at the same time"
                fix = f"Turn off async_execution on {task.name}, so that it waits."
            else:
                continue
            message = f"{task.name} reads {read}, which {fault}{hedge}."
            yield topology.finding("missing-context", level, [task.name, read], message, fix)


def _collisions(crew: CrewLayout, topology: Topology) -> Iterator[Finding]:
    fix = "Give each its own agent, or turn off async_execution."
    if crew.hierarchical:
        fix = "Turn off async_execution: in a hierarchical crew the manager runs every task."
    for group in _async_groups(crew):
        by_agent: dict[str | None, list[str]] = {}
        for task in group:
            agent = "the manager" if crew.hierarchical else task.agent
            by_agent.setdefault(agent, []).append(task.name)
        for agent, names in by_agent.items():
            if agent and len(names) > 1:
                message = f"{listed(names)} run at once on {agent}, who can do one at a time."
                yield topology.finding("agent-collision", "warning", names, message, fix)


def _prompt_cycles(crew: CrewLayout) -> Iterator[Finding]:
    texts = {agent: [text] for agent, text in crew.agents.items()}
    for task in crew.tasks:
        if task.agent in texts:
            texts[task.agent].append(task.text)
    for finding in _lint(tuple((agent, "\n\n".join(parts)) for agent, parts in texts.items())):
        file, line = crew.agent_places.get(finding.nodes[0], (None, None))
        yield replace(deepcopy(finding), file=file, line=line)  # The original stays in the cache.


@lru_cache(maxsize=64)
def _lint(prompts: tuple[tuple[str, str], ...]) -> list[Finding]:
    """The result is cached, because a crew is validated at every kickoff."""
    if len(prompts) < 2:
        return []
    from deadlockguard._static.prompts import lint_prompts  # Compiling its patterns takes time.

    return lint_prompts(dict(prompts)).findings
