"""`@agent_endpoint`: one function as a guarded activity."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar, cast, overload

from typing_extensions import Unpack

from deadlockguard._api import wiring
from deadlockguard._api.exports import adapter
from deadlockguard._core.activity import Activity, active
from deadlockguard._core.calls import Function, acall, call
from deadlockguard._core.generators import aiterate, iterate
from deadlockguard._core.relaying import relaying
from deadlockguard._core.runtime import runtime
from deadlockguard._core.work import ENDPOINT, Args, Kwargs, Work, endpoint_of
from deadlockguard._model.frameworks import framework_of
from deadlockguard._model.policy import Policy, PolicyFields

F = TypeVar("F", bound=Callable[..., Any])


@overload
def agent_endpoint(
    function: F, /, *, name: str | None = None, **policy: Unpack[PolicyFields]
) -> F: ...
@overload
def agent_endpoint(
    *, name: str | None = None, **policy: Unpack[PolicyFields]
) -> Callable[[F], F]: ...
def agent_endpoint(
    function: Any = None, /, *, name: str | None = None, **policy: Unpack[PolicyFields]
) -> Any:
    """Guard a function, method or generator, sync or async. The keywords are those of `Policy`."""
    own = Policy(**policy)
    if name is not None and not (isinstance(name, str) and name):
        raise TypeError(f"name={name!r} is not valid: give the name that reports should use.")
    _prepare()
    decorate = functools.partial(_decorate, name=name, own=own)
    return decorate if function is None else decorate(function)


class _FunctionWork(Work):
    def starting(self, activity: Activity, args: Args, kwargs: Kwargs) -> None:
        if activity.parent is not None and activity.mode != "off":
            from deadlockguard._loops import live  # Importing this module has a time limit.

            live.nested(activity, (args, kwargs))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A function that cloudpickle sent to a new process is the first thing guarded there."""
        vars(self).update(state)
        _prepare()


def _prepare() -> None:
    wiring.connect()
    runtime.hooks.guarding(None)


def _decorate(function: Any, name: str | None, own: Policy) -> Any:
    if isinstance(function, staticmethod | classmethod):
        return type(function)(_decorate(function.__func__, name, own))
    if framework_of(function) == "crewai" and hasattr(function, "unwrap"):
        # What `@agent`, `@task` or `@listen` returned. CrewAI must still find it on the class.
        return _crewai().rewrapped(function, functools.partial(_decorate, name=name, own=own))
    if not callable(function) or isinstance(function, type):
        raise TypeError(
            f"agent_endpoint cannot guard {type(function).__name__} objects. Put it directly on a "
            "function or method, under any @tool, and give its settings by keyword. "
            "For a graph, crew or Flow, use guard()."
        )
    earlier = endpoint_of(function)
    work = _FunctionWork(name or (earlier.name if earlier else _name(function)), own=own)
    if earlier is not None and getattr(function, "__code__", None) in _WRAPPERS:
        work = _FunctionWork(work.name, own=own.over(earlier.own))  # Guarding twice wraps once.
        if inspect.isfunction(function):
            function = function.__wrapped__  # type: ignore[attr-defined]
    code = getattr(inspect.unwrap(function), "__code__", None)
    first = code.co_varnames[: min(code.co_argcount, 1)] if code else ()
    work.is_method = first in (("self",), ("cls",)) and not inspect.ismethod(function)
    wrapper = functools.wraps(function)(_wrapper_for(function)(work, function))
    setattr(wrapper, ENDPOINT, work)
    return wrapper


def _crewai() -> Any:
    return adapter("crewai", "_projects")


def _is_maker(function: Function, args: tuple[Any, ...]) -> bool:
    """Tell whether a method only builds an agent or a task, whose work the policy is for."""
    metaclass = type(type(args[0])) if args else type
    if metaclass is type or framework_of(metaclass) != "crewai":
        return False
    return bool(_crewai().is_maker(type(args[0]), _name(function)))


def _name(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return cast(str, getattr(function, "__name__", type(function).__name__))


def _wrapper_for(function: Any) -> Callable[[Work, Function], Function]:
    for candidate in (function, type(function).__call__):
        if inspect.iscoroutinefunction(candidate):
            return _async
        if inspect.isasyncgenfunction(candidate):
            return _async_generator
        if inspect.isgeneratorfunction(candidate):
            return _generator
    return _sync


def _is_covered(work: Work) -> bool:
    """Tell whether an adapter has made this very call an activity, under the decorator's policy."""
    activity = active.get()
    return activity is not None and activity.covers(work)


def _sync(work: Work, function: Function) -> Function:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if _is_covered(work):
            return function(*args, **kwargs)
        if work.is_method and _is_maker(function, args):
            return _crewai().give_policy(function(*args, **kwargs), work.own)
        return call(work, function, args, kwargs)

    return guarded


def _async(work: Work, function: Function) -> Function:
    async def guarded(*args: Any, **kwargs: Any) -> Any:
        if _is_covered(work):
            return await function(*args, **kwargs)
        if work.is_method and _is_maker(function, args):
            return _crewai().give_policy(await function(*args, **kwargs), work.own)
        return await acall(work, function, args, kwargs)

    return guarded


def _generator(work: Work, function: Function) -> Function:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if _is_covered(work):
            return (yield from function(*args, **kwargs))
        return (yield from iterate(work, function, args, kwargs))

    return guarded


def _async_generator(work: Work, function: Function) -> Function:
    def opening(*args: Any, **kwargs: Any) -> nullcontext[Any]:
        if _is_covered(work):
            return nullcontext(function(*args, **kwargs))
        return nullcontext(aiterate(work, function, args, kwargs))

    return relaying(opening)


_WRAPPERS = {
    wrap(Work(""), print).__code__ for wrap in (_sync, _async, _generator, _async_generator)
}
