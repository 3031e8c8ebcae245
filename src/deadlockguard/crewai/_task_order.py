"""Tells the wait-for graph in what order a crew will start its tasks."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from crewai import Task

from deadlockguard._core.activity import Activity, is_running
from deadlockguard._core.wait_graph import Gate, Vertex, owner
from deadlockguard.crewai import _compat
from deadlockguard.crewai._names import agents_of, name_of, tool_name
from deadlockguard.crewai._steps import Kickoff, Step
from deadlockguard.errors import IncidentError


class TaskOrder:
    def __init__(self, kickoff: Kickoff) -> None:
        self.crew, self.guard = kickoff.app, kickoff.guard
        #: By the id of a task, this is the error that kept its tools from being fetched.
        self.failed_starts: dict[int, IncidentError] = {}
        self._places: dict[int, int] = {}
        self._running: dict[int, Step] = {}
        self._ended: set[int] = set()
        #: The tasks before this one have ended or were passed over.
        self._reached = 0
        #: The crew has failed, and no task may start any more.
        self.is_over = False

    @property
    def tasks(self) -> list[Task]:
        """The crew's tasks, which a callback may still change after the kickoff has begun."""
        tasks: list[Task] = self.crew.tasks
        return tasks

    def __contains__(self, task: object) -> bool:
        if id(task) not in self._places:
            self._places = {id(own): place for place, own in enumerate(self.tasks)}
        return id(task) in self._places

    def start(self, task: Task, step: Step) -> None:
        place = self._places[id(task)]
        self._running[place] = step
        if not task.async_execution:
            self._reached = place

    def end(self, task: Task) -> None:
        place = self._places[id(task)]
        self._ended.add(place)
        self._running.pop(place, None)

    def running(self) -> list[Activity]:
        return [step.activity for step in list(self._running.values()) if step.activity]

    def feeds_a_condition(self, task: Task) -> bool:
        following = self.tasks[self._places[id(task)] + 1 :][:1]
        return any(hasattr(later, "should_execute") for later in following)

    def knows(self, name: str) -> bool:
        return name in self._homes

    def before(self, name: str) -> list[Vertex] | None:
        ways: list[Vertex] = []
        for place, is_certain in self._homes[name].items():
            step = self._running.get(place)
            if step is not None:
                if not (is_certain and step.activity and is_running(step.activity)):
                    return None  # its model may start that work at any time
                ways.append(owner(step.activity))
            elif place not in self._ended and place >= self._reached:
                blockers = [owner(a) for a in self._in_the_way(place) if is_running(a)]
                if not blockers:
                    return None
                fix = f"put the task in which {name} works before the one that waits for it."
                ways.append(Gate("task order", blockers, fix=fix))
        return ways

    def _in_the_way(self, place: int) -> Iterator[Activity]:
        """A task waits for those before it, except within an unbroken series of async tasks."""
        for earlier, step in list(self._running.items()):
            between = self.tasks[earlier : place + 1]
            if step.activity and not all(task.async_execution for task in between):
                yield step.activity

    @cached_property
    def _homes(self) -> dict[str, dict[int, bool]]:
        """For each name, the tasks in which it may run, and whether it lasts as long as they do."""
        homes: dict[str, dict[int, bool]] = {}
        agents = agents_of(self.crew)
        for place, task in enumerate(self.tasks):
            agent = self.crew.manager_agent if self.crew.process == "hierarchical" else task.agent
            tools = [*(task.tools or ()), *_tools(agent)]
            delegates = agent is None or agent.allow_delegation
            if delegates or any(map(_compat.is_delegation_tool, tools)):
                tools += [tool for coworker in agents for tool in _tools(coworker)]
                for coworker in agents:
                    homes.setdefault(name_of(coworker), {})[place] = False
            for tool in tools:
                homes.setdefault(tool_name(tool), {})[place] = False
            for member in filter(None, (task, agent)):
                homes.setdefault(name_of(member), {})[place] = True
        return homes


def _tools(agent: Any) -> list[Any]:
    return list(getattr(agent, "tools", None) or ())
