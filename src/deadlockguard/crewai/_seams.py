"""Gets between one CrewAI object and its methods, without touching its class.

CrewAI's hooks cannot put a deadline on a call, and each one that runs emits an event of its own.
So an object is moved into a subclass of its class, under the same name. Users share tasks and
agents between crews, so every handler lets a call through where no guard concerns it.
"""

from __future__ import annotations

import functools
import inspect
import threading
from abc import ABCMeta
from collections.abc import Callable
from typing import Any, TypeVar, cast

from deadlockguard.crewai import _compat

Proceed = Callable[..., Any]
H = TypeVar("H", bound=Callable[..., Any])
T = TypeVar("T")

_BASE, _SUBCLASS = "__unguarded__", "__guarded__"

_making = threading.Lock()
_handlers: dict[str, dict[str, Callable[..., Any]]] = {kind: {} for kind in _compat.KINDS}


def around(kind: str, *methods: str) -> Callable[[H], H]:
    """Register `handler(obj, proceed, *args)` for public methods, or those in `private.METHODS`."""

    def register(handler: H) -> H:
        for method in methods:
            name = _compat.METHODS.get(kind, {}).get(method, (method,))[0]
            _handlers[kind][name] = handler
        return handler

    return register


def extend(obj: T) -> T:
    cls = type(obj)
    if _BASE not in vars(cls):
        object.__setattr__(obj, "__class__", vars(cls).get(_SUBCLASS) or _subclass(cls))
    return obj


def unguarded_class(obj: object) -> Any:
    return vars(type(obj)).get(_BASE, type(obj))


def _subclass(base: type) -> type:
    kind = next(kind for kind, cls in _compat.KINDS.items() if issubclass(base, cls))
    names = {
        name: _method(base, name, handler)
        for name, handler in _handlers[kind].items()
        if hasattr(base, name)
    }
    names |= {"__module__": base.__module__, "__qualname__": base.__qualname__, "__slots__": ()}
    names |= {_BASE: base, "__doc__": base.__doc__, "__reduce_ex__": _reduce}
    # Pydantic's metaclass would spend a tenth of a second on a schema equal to the inherited one.
    subclass = ABCMeta.__new__(type(base), base.__name__, (base,), names)
    with _making:  # two threads may have got this far
        if _SUBCLASS not in vars(base):
            type.__setattr__(base, _SUBCLASS, subclass)
    return cast(type, vars(base)[_SUBCLASS])


def _method(base: Any, name: str, handler: Callable[..., Any]) -> Any:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Looked up at each call, so that a method which is patched later still runs.
        return handler(self, getattr(super(vars(base)[_SUBCLASS], self), name), *args, **kwargs)

    async def amethod(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return await method(self, *args, **kwargs)

    chosen = amethod if inspect.iscoroutinefunction(handler) else method
    return functools.wraps(getattr(base, name))(chosen)


def _reduce(obj: Any, protocol: object) -> tuple[Any, ...]:
    """Pickle finds a class by its name, and would find the base."""
    return _blank, (unguarded_class(obj),), obj.__getstate__()


def _blank(base: type) -> object:
    return extend(object.__new__(base))
