"""Reads CrewAI's config files without importing CrewAI or running any code."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from deadlockguard._cli.check.crew_class import CrewClass, crew_class
from deadlockguard._cli.check.documents import Entries, load, load_mapping
from deadlockguard._cli.check.subject import Subject
from deadlockguard._model.findings import listed
from deadlockguard._model.topology import Place
from deadlockguard._static.crews import CrewLayout, CrewTask, crew_topology
from deadlockguard._static.flows import FlowMethod, flow_topology

_MOST_CONDITION_PARTS = 1000
_MOST_CONDITION_DEPTH = 50
#: CrewAI adds these to a Flow that has a `conversational` block. A model picks the router's label.
_CONVERSATIONAL = (
    FlowMethod("route_conversation", start=True, is_router=True),
    FlowMethod("converse_turn", listen="converse"),
    FlowMethod("end_conversation", listen="end"),
    FlowMethod("answer_from_history_turn", listen="answer_from_history"),
)


def read_yaml_crew(path: Path) -> Subject:
    """Read a `tasks.yaml` and the `agents.yaml` beside it."""
    entries = load_mapping(path)
    code = crew_class(path.parent)
    tasks = [_task(str(name), entries.section(name), entries.place_of(name)) for name in entries]
    agents_path = path.with_name(path.name.replace("tasks", "agents"))
    agents = Entries(Place(str(agents_path), 1))
    if agents_path != path and agents_path.is_file() and load(agents_path) is not None:
        agents = load_mapping(agents_path)
    plan = _yaml_plan(_as_coded(tasks, code), agents)
    topology = crew_topology(plan)
    known = plan.agents.keys() | code.agents
    for task in tasks if known else ():
        if task.agent and task.agent not in known:
            message = (
                f"{task.name} is given to {task.agent}, which is not in {agents_path.name}. "
                "CrewAI raises on it, unless an @agent method has that name."
            )
            fix = f"Use one of {listed(sorted(known))}, or add the agent."
            finding = topology.finding("unknown-target", "warning", [task.name], message, fix)
            topology.findings.append(finding)
    return Subject(str(path), topology, entries.place)


def read_yaml_agents(path: Path) -> Subject:
    """Read an `agents.yaml` whose tasks are written in Python."""
    agents = load_mapping(path)
    return Subject(str(path), crew_topology(_yaml_plan([], agents)), agents.place)


def _yaml_plan(tasks: list[CrewTask], agents: Entries) -> CrewLayout:
    return CrewLayout(
        tasks,
        {str(name): _prompt(agents.section(name)) for name in agents},
        settled=False,
        agent_places={str(name): agents.place_of(name) for name in agents},
    )


def _as_coded(tasks: list[CrewTask], code: CrewClass) -> list[CrewTask]:
    """A context names `@task` methods, which also set the order. They may have no YAML entry."""
    by_key = {task.name: task for task in tasks}
    keys = {name: method.key for name, method in code.tasks.items()}
    for key, fields in code.tasks.values():
        by_key[key] = replace(by_key.get(key) or CrewTask(key, None), **fields)
    return [
        replace(task, context=task.context and [keys.get(n, n) for n in task.context])
        for task in map(by_key.__getitem__, dict.fromkeys([*keys.values(), *by_key]))
    ]


def read_json_crew(crew: Entries, folder: Path, name: str) -> Subject:
    """Read a `crew.jsonc` with its `agents` folder, or a crew written inside a Flow."""
    tasks: dict[str, CrewTask] = {}
    for number, task in enumerate(crew.typed("tasks", list, "a list of tasks") or (), 1):
        if not isinstance(task, Entries):
            raise crew.fault("tasks", f"task {number} must be a mapping.")
        title = task.typed("name", str, "text") or f"task {number}"
        title = f"{title} #{number}" if title in tasks else title
        tasks[title] = _task(title, task, task.place)
    if not tasks:
        raise crew.fault("tasks", "the crew has no tasks.")
    agents = dict(_json_agents(crew, folder))
    plan = CrewLayout(
        list(tasks.values()),
        {agent: _prompt(entries) for agent, entries in agents.items()},
        hierarchical=crew.get("process") == "hierarchical",
        agent_places={agent: entries.place for agent, entries in agents.items()},
    )
    return Subject(name, crew_topology(plan), crew.place)


def _json_agents(crew: Entries, folder: Path) -> Iterator[tuple[str, Entries]]:
    agents = crew.typed("agents", (list, Entries), "a list of names") or []
    if isinstance(agents, Entries):
        yield from ((str(name), agents.section(name)) for name in agents)
        return
    wanted = {name for name in [*agents, crew.get("manager_agent")] if isinstance(name, str)}
    for path in sorted(folder.glob("agents/*.json*")):
        if path.stem in wanted and path.suffix in (".json", ".jsonc"):
            yield path.stem, load_mapping(path)


def _task(name: str, task: Entries, place: Place) -> CrewTask:
    context = task.typed("context", list, "a list of task names")
    if any(isinstance(read, list | dict) for read in context or ()):
        raise task.fault("context", "context must be a list of task names.")
    agent = task.get("agent")
    return CrewTask(
        name,
        None if context is None else [str(read) for read in context if read is not None],
        agent.strip() if isinstance(agent, str) else None,
        is_async=_is_on(task.get("async_execution")),
        is_conditional="condition" in task,
        text=_text(task, "description", "expected_output"),
        place=task.place_of("context") if "context" in task.key_lines else place,
    )


def _is_on(value: object) -> bool:
    """CrewAI reads these fields with pydantic, which also takes words and numbers."""
    return isinstance(value, int | str) and str(value).lower() in ("true", "yes", "on", "1")


def _prompt(agent: Entries) -> str:
    return _text(agent, "role", "goal", "backstory")


def _text(entries: Entries, *keys: str) -> str:
    return "\n\n".join(entries[key] for key in keys if isinstance(entries.get(key), str))


def read_flow_file(flow: Entries, path: Path) -> Iterator[Subject]:
    """Read a declarative Flow, and then the crews that are written inside it."""
    methods = flow.section("methods")
    read = [_method(str(name), methods.section(name), methods.place_of(name)) for name in methods]
    is_declared = flow.get("conversational") is not None
    if is_declared and _is_on(flow.section("conversational").get("enabled", True)):
        read += (method for method in _CONVERSATIONAL if method.name not in methods)
    if not read:
        raise flow.fault("methods", "the Flow has no methods.")
    yield Subject(str(path), flow_topology(read, resumable=bool(flow.get("persist"))), flow.place)
    for name in methods:
        action = methods.section(name).section("do")
        if action.get("call") == "crew" and action.get("with"):
            yield read_json_crew(action.section("with"), path.parent, f"{path}:{name}")


def _method(name: str, method: Entries, place: Place) -> FlowMethod:
    feedback = method.section("human_feedback")
    outcomes = _labels(feedback)
    start = method.get("start")
    return FlowMethod(
        name,
        start if isinstance(start, bool) else _condition(method, "start"),
        _condition(method, "listen"),
        is_router=bool(outcomes) or _is_on(method.get("router")),
        returns=outcomes,
        read=bool(outcomes),
        declared=() if outcomes else _labels(method),
        asks_person=bool(feedback),
        place=place,
    )


def _labels(entries: Entries) -> tuple[str, ...]:
    labels = entries.typed("emit", list, "a list of labels") or ()
    if not all(isinstance(label, str) for label in labels):
        raise entries.fault("emit", "emit must be a list of labels. Quote yes, no and numbers.")
    return tuple(labels)


def _condition(method: Entries, key: str) -> str | Entries | None:
    condition: str | Entries | None = method.get(key)
    parts = [] if condition is None else [(condition, 0)]
    for part, depth in parts:
        if len(parts) > _MOST_CONDITION_PARTS or depth > _MOST_CONDITION_DEPTH:
            raise method.fault(key, f"{key} has too many parts, or is nested too deeply.")
        if isinstance(part, str):
            continue
        inner = part.get("and", part.get("or")) if isinstance(part, Entries) else None
        if not inner or not isinstance(inner, list):
            raise method.fault(key, f"{key} must be a name, {{and: [...]}} or {{or: [...]}}.")
        parts += ((branch, depth + 1) for branch in inner)
    return condition
