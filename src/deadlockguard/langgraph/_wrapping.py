"""The two ways in which the adapter attaches itself: to a public method, and to one graph."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

from deadlockguard._core.runtime import mutex

#: A guarded graph keeps its outermost location in this attribute.
GUARD = "_deadlockguard"
_MARK = "_deadlockguard_wrapper"


def wrap_method(owner: type, name: str, around: Callable[[Any], Any]) -> None:
    """Replace a method with `around(method)`, unless that has been done.

    A tracing library's later wrapper carries the mark along, as `functools.wraps` and wrapt both
    do. If somebody has put the original method back, it is wrapped again.
    """
    method = getattr(owner, name)
    if not getattr(method, _MARK, False):
        wrapper = wraps(method)(around(method))
        setattr(wrapper, _MARK, True)
        seen = vars(owner).get(name)
        with mutex:
            if vars(owner).get(name) is seen and not getattr(seen, _MARK, False):
                setattr(owner, name, wrapper)


def unguarded_copy(graph: Any) -> Any:
    """Return a shallow copy. LangGraph's own `copy` validates again and drops private fields."""
    other = object.__new__(type(graph))
    vars(other).update(vars(graph))
    vars(other).pop(GUARD, None)
    return other
