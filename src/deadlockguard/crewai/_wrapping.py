"""Puts our handlers around methods of CrewAI's classes.

A handler is called as `handler(obj, proceed, *args, **kwargs)`, exactly once for each call of the
method, even if a subclass overrides it and calls `super()`. Every handler just proceeds where no
guard concerns the call. The user's objects keep their classes, so `type`, `pickle` and `copy` do
what they did.

CrewAI's hooks are not used, because they cannot put a deadline around a call, each one that runs
emits an event of its own, and the older releases have few of them.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType
from typing import Any, TypeVar

Proceed = Callable[..., Any]
Handler = Callable[..., Any]
T = TypeVar("T")

#: A class keeps its handlers under this name, where its subclasses find them.
_HANDLERS = "__deadlockguard_handlers__"
#: A wrapper refers to itself under this name, which `functools.wraps` copies to wrappers around it.
_WRAPPER = "__deadlockguard_wrapper__"


def handle(cls: type, handlers: Mapping[str, Handler]) -> None:
    """Wrap the named methods of `cls`, and have `cover` do so for its subclasses."""
    type.__setattr__(cls, _HANDLERS, {**getattr(cls, _HANDLERS, {}), **handlers})
    _cover_class(cls)


def wrap_early(cls: type, name: str, before: Callable[[], None]) -> None:
    """Wrap a method whose handler is not loaded. A call uses the one that it has after `before`."""

    def handler(obj: Any, proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
        before()
        loaded = getattr(cls, _HANDLERS, {}).get(name)
        return loaded(obj, proceed, *args, **kwargs) if loaded else proceed(*args, **kwargs)

    async def ahandler(obj: Any, proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
        return await handler(obj, proceed, *args, **kwargs)

    if _wrapper_in(method := getattr(cls, name)) is None:
        chosen = ahandler if inspect.iscoroutinefunction(method) else handler
        type.__setattr__(cls, name, _wrapper(cls, name, vars(cls).get(name), chosen))


def share(cls: type, base: type) -> None:
    """Have `cover` treat every subclass of `base` as it does `cls`."""
    type.__setattr__(base, _HANDLERS, getattr(cls, _HANDLERS, {}))


def cover(obj: T) -> T:
    """Wrap the methods that the class of `obj`, or `obj` itself, has overridden."""
    _cover_class(type(obj))
    own = getattr(obj, "__dict__", {})
    for name, handler in getattr(type(obj), _HANDLERS, {}).items():
        # CrewAI replaces methods on an agent that has `a2a`.
        if isinstance(own.get(name), MethodType) and not hasattr(own[name], _WRAPPER):
            own[name] = MethodType(_wrapper(type(obj), name, own[name].__func__, handler), obj)
    return obj


def cover_subclasses(cls: type) -> None:
    """Do so for every subclass of `cls` that has been defined by now."""
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        _cover_class(subclass)
        cover_subclasses(subclass)


def _cover_class(cls: type) -> None:
    for name, handler in getattr(cls, _HANDLERS, {}).items():
        method = getattr(cls, name, None)
        if method is None or _wrapper_in(method) is not None:
            continue
        wrapper = _wrapper(cls, name, vars(cls).get(name), handler)
        if isinstance(method, property):
            type.__setattr__(cls, name, method.getter(wrapper))
        else:
            type.__setattr__(cls, name, wrapper)


def _wrapper_in(method: Any) -> object:
    return getattr(method.fget if isinstance(method, property) else method, _WRAPPER, None)


def _wrapper(cls: Any, name: str, original: Any, handler: Handler) -> Any:
    """`original` is None if `cls` inherits the method, which is then looked up at each call."""
    shown = getattr(cls, name) if original is None else original
    is_property = isinstance(shown, property)

    def bound(obj: Any) -> Any:
        if original is None:
            return getattr(super(cls, obj), name)
        return original.__get__(obj, type(obj)) if hasattr(original, "__get__") else original

    def call(obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        proceed = functools.partial(bound, obj) if is_property else bound(obj)
        outermost = _wrapper_in(vars(obj).get(name) or getattr(type(obj), name))
        if outermost is not None and outermost is not wrapper:
            return proceed(*args, **kwargs)
        return handler(obj, proceed, *args, **kwargs)

    async def acall(obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        return await call(obj, *args, **kwargs)

    wrapper = acall if inspect.iscoroutinefunction(handler) else call
    function = getattr(shown, "__func__", shown)  # A static method has its function inside.
    if isinstance(function, FunctionType):
        functools.update_wrapper(wrapper, function)
    setattr(wrapper, _WRAPPER, wrapper)
    return wrapper
