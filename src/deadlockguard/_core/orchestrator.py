"""A fallback that keeps a team working while its supervisor or manager is stuck."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from deadlockguard._core.activity import Activity
from deadlockguard._core.runtime import mutex
from deadlockguard._core.work import Args
from deadlockguard._model.durations import NEVER, Duration, seconds
from deadlockguard._model.incident import Incident
from deadlockguard._model.policy import Policy
from deadlockguard.errors import StallError


class RoundRobin:
    """Give it as an orchestrator's own `fallback`.

    Stopping the orchestrator has ended the sub-task that it was stuck on. This then sends the work
    to each of `workers` in turn, and meanwhile gives `timeout` to all in the run that have none.
    The orchestrator is still asked first at each of its turns, and one answer restores it. When
    every worker has had a turn and it is still stuck, a graph's run ends.

    `route` makes the orchestrator's result from a worker's name, or from None at the end. Give it
    where that result is read by a router of your own.
    """

    def __init__(
        self,
        workers: Iterable[str],
        *,
        timeout: Duration = 60,
        route: Callable[[str | None], Any] | None = None,
    ) -> None:
        self.workers = [] if isinstance(workers, str) else list(workers)
        if not self.workers or not all(isinstance(worker, str) for worker in self.workers):
            raise ValueError(f"workers={workers!r} is not valid: give a list of their names.")
        self.timeout = seconds("timeout", timeout) or NEVER
        self.route = route

    def stand_in(self, stuck: Activity, args: Args, incident: Incident) -> Any:
        run, name = stuck.run, stuck.work.orchestrator or stuck.name
        with mutex:
            run.stand_ins = run.stand_ins or {}
            turn, inherited = run.stand_ins.get(name, (0, run.inherited))
            run.stand_ins[name] = turn + 1, inherited
            bound = Policy(timeout=self.timeout)
            run.inherited = bound if inherited is None else inherited.over(bound)
        if stuck.work.orchestrator:  # Its list of tasks comes to an end by itself.
            turn %= len(self.workers)
        if turn > len(self.workers):  # It was told to end, and has come back.
            raise StallError(incident)
        worker = self.workers[turn] if turn < len(self.workers) else None
        return self.route(worker) if self.route else stuck.work.routed(worker, args, incident)

    def __call__(self) -> None:
        raise TypeError("A RoundRobin is given as a fallback, and is not called.")


def restore(activity: Activity) -> None:
    """An activity has answered: if it was a stuck orchestrator, its stand-in steps down."""
    run = activity.run
    with mutex:
        if run.stand_ins and activity.name in run.stand_ins:
            run.inherited = run.stand_ins.pop(activity.name)[1]
