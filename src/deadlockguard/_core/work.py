"""What stays the same between calls of one node, task, tool or function.

Adapters subclass `Work` to say what a fallback must look like in their framework.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from typing_extensions import Self

from deadlockguard._model import wording
from deadlockguard._model.frameworks import called_as_tool
from deadlockguard._model.policy import DEFAULT, Policy

if TYPE_CHECKING:
    from deadlockguard._core.settings import Settings
    from deadlockguard._model.incident import Incident

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

#: The fields that a graph passes on to the graphs and crews that run inside it.
PASSED_ON = ("timeout", "idle_timeout", "human_timeout", "max_repeats")


class Work:
    """The name and policy of an activity.

    `own` was given to this work alone, and `settings` to the whole graph. Work with `settings` is
    a leaf: graph-wide limits bind it, except while another leaf or a run is going on inside it.

    `routes`: its result decides a route, so only its own fallback may answer for it.
    `joins`: it does not return before its child activities do, wherever they run.
    `endpoint`: the decorator whose policy is part of `own`, and which must not guard it again.
    """

    #: The settings of the run that this work opens, if it opens one.
    opens: Settings | None = None
    is_method = False
    #: False where the framework calls it in a copy of the context that nothing reads afterwards.
    shares_context = True
    #: Who leads this work, if its turns are a fixed list of tasks, each with a name of its own.
    orchestrator: str | None = None

    def __init__(
        self,
        name: str,
        kind: str = "function",
        own: Policy = DEFAULT,
        settings: Settings | None = None,
        *,
        routes: bool = False,
        joins: bool = False,
        endpoint: Work | None = None,
    ) -> None:
        self.name, self.kind, self.own = name, kind, own
        self.routes, self.joins, self.endpoint = routes, joins, endpoint
        self.is_leaf = settings is not None
        self.ladder = settings.degrade if settings else None
        wide = settings.policy if settings else DEFAULT
        self._set_policy(own.over(wide.without("fallback") if routes else wide))

    def _set_policy(self, policy: Policy) -> None:
        self.policy = policy
        self.priority = policy.priority if policy.sets("priority") else None
        recovers = policy.fallback is not None or policy.retries > 0
        limited = policy.timeout is not None or policy.idle_timeout is not None
        self.moves = limited or recovers
        self.lends = self.is_leaf and limited and not self.own.sets("timeout")

    def under(self, wider: Policy) -> Self:
        """This work inside a graph whose limits fill the gaps in its policy."""
        work = copy.copy(self)
        work._set_policy(self.policy.over(wider))
        return work

    def fallback_input(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """What the fallback is offered. It gets as much of this as it has parameters for."""
        return args, kwargs

    def skipped(self, args: Args, incident: Incident) -> Any:
        """The empty result that `SKIP` stands for."""
        return wording.for_model(self.name, incident) if called_as_tool() else None

    def routed(self, worker: str | None, args: Args, incident: Incident) -> Any:
        """The result that sends the run to `worker`, or ends it if there is none left to try."""
        return worker

    def shaped(self, result: Any, args: Args, incident: Incident) -> Any:
        """Turn what a fallback gave, or one of the two results above, into the framework's own."""
        return result


def run_work(name: str, settings: Settings, *, in_place: bool = False) -> Work:
    """The work of a whole invoke or kickoff. Its deadline is `run_timeout`."""
    stays = in_place or any(p.in_place for p in (settings.policy, *settings.per.values()))
    work = Work(name, "run", Policy(timeout=settings.run_timeout, in_place=stays), joins=True)
    work.opens = settings
    return work
