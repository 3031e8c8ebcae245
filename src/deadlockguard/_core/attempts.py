"""The attempts at one guarded call: the first, any retries, and then its fallback.

This is the only retry loop. A driver, for a sync call, an async call or a generator, repeats
`with attempts:` around one attempt. Leaving that block with an incident that can be answered
swallows the error, and sets up the next attempt.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

from typing_extensions import Self

from deadlockguard._core import notices, orchestrator, recovery
from deadlockguard._core.activity import Activity
from deadlockguard._core.recovery import BackOff, Fallback
from deadlockguard._core.wait_graph import Wait
from deadlockguard._core.work import Args, Kwargs, Work
from deadlockguard.errors import Abandoned, GuardError

Function = Callable[..., Any]


class Attempts:
    #: This is set once the next attempt is the fallback.
    fallback: Fallback | None = None
    _back_off: BackOff | None = None

    def __init__(self, work: Work, function: Function, args: Args, kwargs: Kwargs) -> None:
        self.work, self.function, self.args, self.kwargs = work, function, args, kwargs
        self.activity = Activity(work)
        #: While this is true, the driver must block in `next_wait()` before it starts.
        self.must_wait = work.degrade is not None

    def next_wait(self, *, is_async: bool = False) -> Wait | None:
        """Return the back-off before a retry, and then the turn of work that is serialized."""
        wait: Wait | None = self._back_off
        self._back_off = None
        if wait is None:
            self.must_wait = False
            if self.work.degrade is not None and self.fallback is None:
                wait = self.work.degrade.turn(self.activity, is_async=is_async)
        return wait

    @property
    def is_skipped(self) -> bool:
        """Whether the answer is `SKIP`, which needs no activity."""
        return self.fallback is not None and self.fallback.is_skip

    def succeeded(self, result: Any) -> Any:
        """Return what the caller gets for the result of this attempt."""
        if self.fallback is not None:
            return self.fallback.answered(result)
        activity = self.activity
        run = activity.run
        if run.stand_ins and activity.work.kind not in ("fallback", "router"):
            orchestrator.restore(activity)
        if run.fallbacks and activity.work.kind == "function":
            run.forget_fallback(activity.name)
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if error is None:
            return False
        failure = recovery.explained(error, self.activity)
        if self.fallback is not None:
            self.fallback.failed(failure)
        elif isinstance(failure, Exception) and self._recover(failure):
            return True
        elif not isinstance(failure, Exception | Abandoned | GeneratorExit):
            notices.interrupted(self.activity, failure)
        if failure is not error:
            raise failure from error
        if isinstance(error, Abandoned) and self.activity.parent is None:
            raise GuardError(f"{self.activity.name} was abandoned by its caller.") from None
        return False

    def _recover(self, error: Exception) -> bool:
        failed = self.activity
        step = recovery.decide(failed, error, self.args, self.kwargs)
        if step is None:
            return False
        if isinstance(step, Fallback):
            self.fallback, self.must_wait = step, False
            self.function, self.args, self.kwargs = step.function, step.args, step.kwargs
        else:
            self._back_off, self.must_wait = step, True
        if not self.is_skipped:
            # The successor joins first, so there is no moment at which neither is in the run.
            self.activity = Activity(self.fallback.work if self.fallback else self.work, failed)
            self.activity.join()
            self.close(failed)
        return True

    def close(self, activity: Activity) -> None:
        activity.close()
        if self.work.degrade is not None:
            self.work.degrade.dismiss(activity)


def to_its_end(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function, sync or async, from sync code."""
    result = function(*args, **kwargs)
    return asyncio.run(result) if inspect.iscoroutine(result) else result
