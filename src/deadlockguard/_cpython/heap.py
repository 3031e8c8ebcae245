"""Asks the garbage collector who refers to an object. Each question walks the whole heap."""

import gc
from types import BuiltinMethodType, MethodType
from typing import Any


def entered_by_with(managers: list[Any]) -> list[Any]:
    """Return each of `managers` once for every `with` statement that is in or entering it.

    Before Python 3.14, each such statement keeps its manager's bound `__exit__` alive.
    """
    return [
        method.__self__
        for method in gc.get_referrers(*managers)
        if issubclass(type(method), MethodType | BuiltinMethodType)
        and method.__name__ in ("__exit__", "__aexit__")
    ]
