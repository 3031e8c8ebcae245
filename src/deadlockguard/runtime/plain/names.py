"""Finds the object that an expression names in a frame, without running any of the user's code."""

from __future__ import annotations

import ast
import inspect
from types import FrameType, FunctionType, MemberDescriptorType, MethodType
from typing import Any

from deadlockguard.runtime import stacks
from deadlockguard.runtime.plain.source import Use

UNKNOWN: Any = object()

_KEYS = (str, int, bytes, type(None))
_DEEPEST_CALL = 3


def evaluate(node: ast.expr, frame: FrameType) -> Any:
    match node:
        case ast.Constant(value=value):
            return value
        case ast.Name(id=name):
            code = frame.f_code
            is_local = name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
            return (frame.f_locals if is_local else frame.f_globals).get(name, UNKNOWN)
        case ast.Attribute(value=parent, attr=name):
            return _attribute(evaluate(parent, frame), _mangled(name, frame))
        case ast.Subscript(value=parent, slice=key):
            return _item(evaluate(parent, frame), evaluate(key, frame))
    return UNKNOWN


def _mangled(name: str, frame: FrameType) -> str:
    scopes = frame.f_code.co_qualname.split(".")
    if name.startswith("__") and not name.endswith("__") and len(scopes) > 1:
        return f"_{scopes[-2].lstrip('_')}{name}"
    return name


def _attribute(parent: Any, name: str) -> Any:
    if parent is UNKNOWN:
        return UNKNOWN
    found = inspect.getattr_static(parent, name, UNKNOWN)
    if found is UNKNOWN and name != "__pydantic_private__":  # where a tool class keeps its lock
        return _item(_attribute(parent, "__pydantic_private__"), name)
    if type(found) is MemberDescriptorType:
        try:
            return found.__get__(parent)
        except (AttributeError, TypeError):
            return UNKNOWN
    return found


def _item(parent: Any, key: Any) -> Any:
    kind = type(parent)
    if issubclass(kind, dict) and type(key) in _KEYS:
        return dict.get(parent, key, UNKNOWN)
    if kind in (list, tuple, str) and type(key) is int and -len(parent) <= key < len(parent):
        return parent[key]
    return UNKNOWN


def may_have_let_go(use: Use, lock: object, frame: FrameType) -> bool:
    """Whether the block, or a function that it calls, might have released its lock by hand."""
    released = [evaluate(node, frame) for node in use.released]
    if any(other is lock or other is UNKNOWN for other in released):
        return True
    return any(_releases(evaluate(node, frame), _DEEPEST_CALL) for node in use.called)


def _releases(function: Any, depth: int) -> bool:
    if type(function) in (MethodType, staticmethod, classmethod):
        function = function.__func__
    if type(function) is not FunctionType:
        return type(function) is type(print) and function.__name__ == "release"
    code = function.__code__
    if stacks.origin(code.co_filename) != "user":
        return False
    if "release" in code.co_names:
        return True
    named = [function.__globals__.get(name) for name in code.co_names]
    return depth > 1 and any(_releases(callee, depth - 1) for callee in named)


def label(node: ast.expr, lock: object, frame: FrameType) -> str:
    """The name by which the user knows a lock: its global one, or else the expression's."""
    written = ast.unparse(node)
    known = [name for name, value in list(frame.f_globals.items()) if value is lock]
    if known:
        return written if written in known else known[0]
    if isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Constant):
        # The key is the user's data, so only its place in the container is told.
        parent = evaluate(node.value, frame)
        items = list(dict.values(parent)) if issubclass(type(parent), dict) else parent
        if type(items) in (list, tuple):
            place = next((i for i, item in enumerate(items) if item is lock), "?")
            return f"{ast.unparse(node.value)}[#{place}]"
    return written
