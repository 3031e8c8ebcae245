"""What stays the same between calls of one node, task, tool or function.

Adapters subclass `Work` to say what a fallback must look like in their framework.
"""

from __future__ import annotations

import copy
from functools import partial
from typing import TYPE_CHECKING, Any

from typing_extensions import Self

from deadlockguard._model import wording
from deadlockguard._model.frameworks import called_as_tool
from deadlockguard._model.policy import DEFAULT, BudgetFields, Mode, Policy

if TYPE_CHECKING:
    from deadlockguard._core.activity import Activity
    from deadlockguard._core.settings import Settings
    from deadlockguard._model.incident import Incident

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

#: A graph passes these fields on to the graphs and crews that run inside it.
PASSED_ON = (
    "timeout",
    "idle_timeout",
    "human_timeout",
    "max_repeats",
    "model_timeout",
    "tool_timeout",
    "correct",
)
#: These fields of a whole graph bind its run, and not each of its leaves.
_OF_THE_RUN = ("mode", *BudgetFields.__annotations__)
#: A decorated function has its `Work` under this name.
ENDPOINT = "__deadlockguard__"
#: No limit is learned for these kinds of work.
_UNTIMED = ("run", "block", "fallback", "router")


class Work:
    """The name and policy of an activity.

    `own` was given to this work alone, and `settings` to the whole graph. Work with `settings` is
    a leaf: graph-wide limits bind it, except while another leaf or a run is going on inside it.

    `routes`: its result decides a route, so only its own fallback may answer for it.
    `joins`: it does not return before its child activities do, wherever they run.
    `endpoint`: the decorator whose policy is part of `own`, and which must not guard it again.
    """

    #: These are the settings of the run that this work opens, if it opens one.
    opens: Settings | None = None
    #: This is the name that the author gave to the graph, crew or Flow whose run this is.
    title: str | None = None
    #: Learned durations know that graph by this name, even where it has no title.
    identity: str | None = None
    #: Reports call its deadline by the name of this setting.
    limit_name = "timeout"
    #: If true, a stop of its caller does not stop it. A checkpoint must still be written.
    outlives_caller = False
    is_method = False
    #: This is false where the framework calls it in a copy of the context that nothing reads later.
    shares_context = True
    #: This is who leads this work, if its turns are a fixed list of tasks, each with its own name.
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
        self.is_leaf, self.is_timed = settings is not None, kind not in _UNTIMED
        if kind == "run":
            self.limit_name = "run_timeout"
        self.degrade = settings.degrade if settings else None
        wide = settings.policy if settings else DEFAULT
        self._set_policy(own.over(wide.without("fallback") if routes else wide))

    def _set_policy(self, policy: Policy) -> None:
        self.policy = policy
        self.priority = policy.priority if policy.sets("priority") else None
        self.mode: Mode | None = policy.mode if policy.sets("mode") else None
        recovers = policy.fallback is not None or policy.retries > 0
        self.has_deadline = policy.timeout is not None or policy.idle_timeout is not None
        self.moves = self.has_deadline or recovers
        #: A limit of the whole graph binds the leaves, so this clock stops while another runs.
        self.pauses_for_children = (
            self.is_leaf and self.has_deadline and not self.own.sets("timeout")
        )

    def under(self, wider: Policy) -> Self:
        """Return this work inside a graph whose limits fill the gaps in its policy."""
        work = copy.copy(self)
        work._set_policy(self.policy.over(wider))
        return work

    def starting(self, activity: Activity, args: Args, kwargs: Kwargs) -> None:
        """An attempt is about to call its function. An error raised here ends that attempt."""

    def fallback_input(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Return what the fallback is offered. It gets as much of this as it has parameters for."""
        return args, kwargs

    def skipped(self, args: Args, incident: Incident) -> Any:
        """Return the empty result that `SKIP` stands for."""
        return wording.for_model(self.name, incident) if called_as_tool() else None

    def routed(self, worker: str | None, args: Args, incident: Incident) -> Any:
        """Return the result that sends the run to `worker`, or ends it if none is left to try."""
        return worker

    def shaped(self, result: Any, args: Args, incident: Incident) -> Any:
        """Turn what a fallback gave, or one of the two results above, into the framework's own."""
        return result


def run_work(name: str, settings: Settings, *, in_place: bool = False) -> Work:
    """Return the work of a whole invoke or kickoff. Its deadline is `run_timeout`."""
    stays = in_place or any(p.in_place for p in (settings.policy, *settings.per.values()))
    own = Policy(timeout=settings.run_timeout, in_place=stays)
    work = Work(name, "run", own.over(settings.policy.only(*_OF_THE_RUN)), joins=True)
    work.opens = settings
    return work


def endpoint_of(function: object) -> Work | None:
    """Return the work of a decorated function, seen through bound methods, partials and `wraps`."""
    while isinstance(function, partial):
        function = function.func
    work = getattr(function, ENDPOINT, None)
    return work if isinstance(work, Work) else None
