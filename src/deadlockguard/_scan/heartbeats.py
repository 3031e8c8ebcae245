"""Finds what `agent_id` entries report of themselves: wait cycles and troubled states."""

from __future__ import annotations

from collections.abc import Iterator

from deadlockguard._model.graphs import cycle_through, loops
from deadlockguard._scan.records import Entry
from deadlockguard._scan.verdict import Sign

_TROUBLED = ("looping", "stuck", "repeating", "contradicting")
_RESTING = ("idle", "done", "finished", "completed")


def is_heartbeat(entry: Entry) -> bool:
    """An agent that is blocked or at rest repeats its last output with every heartbeat."""
    return bool(entry.blocked_on) or entry.state in _RESTING


class Heartbeats:
    """Only each agent's latest entry counts."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[int, str, tuple[str, ...]]] = {}

    def add(self, number: int, entry: Entry) -> None:
        self._latest[entry.agent] = number, entry.state, entry.blocked_on

    def findings(self) -> Iterator[Sign]:
        yield from self._wait_cycles()
        for agent, (number, state, _) in self._latest.items():
            if state in _TROUBLED:
                yield Sign(
                    "reported_state", [agent], [number], f"{agent} reports that it is {state}"
                )

    def _wait_cycles(self) -> Iterator[Sign]:
        waits = {agent: [*blocked_on] for agent, (*_, blocked_on) in self._latest.items()}
        if not any(waits.values()):
            return  # The search for cycles would import networkx, which takes time.
        for members in loops(waits):
            cycle = cycle_through(min(members), waits, members)
            agents = list(dict.fromkeys(cycle + sorted(members)))
            turns = sorted(self._latest[agent][0] for agent in agents)
            yield Sign("wait_cycle", agents, turns, f"Wait cycle: {' → '.join([*cycle, cycle[0]])}")
