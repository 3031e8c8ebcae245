"""Tells from its source that a function only looks at the data that it is given, so cannot hang.

Most routers are such functions. Whatever is not listed here is taken to be able to block.
"""

from __future__ import annotations

import ast
from collections.abc import Collection, Container
from types import FunctionType

from deadlockguard._cpython import bytecode, source
from deadlockguard._static.code import look_up

_SYNTAX = (
    *(ast.Return, ast.If, ast.Assign, ast.AnnAssign, ast.Expr, ast.Pass),
    *(ast.IfExp, ast.BoolOp, ast.UnaryOp, ast.BinOp, ast.Compare, ast.NamedExpr),
    *(ast.Constant, ast.Subscript, ast.Slice, ast.List, ast.Tuple, ast.Set, ast.Dict),
    *(ast.ListComp, ast.GeneratorExp, ast.comprehension, ast.keyword),
    *(ast.expr_context, ast.boolop, ast.unaryop, ast.cmpop, ast.Add, ast.Sub, ast.Mod),
)
_BUILTINS = (len, bool, any, all, isinstance, hasattr, getattr)
_STRING_METHODS = ("lower", "upper", "strip", "startswith", "endswith")
_CONSTANTS = (str, int, float, bool)


def only_reads_data(function: object, fields: Container[object], classes: Collection[type]) -> bool:
    """`fields` name the attributes that hold plain data, and `classes` are quick to make."""
    if not isinstance(function, FunctionType):
        return False
    code = function.__code__
    found = source.definition(code)
    if found is None or code.co_argcount != 1:
        return False
    nodes = found.own_nodes
    words = {word for node in nodes for _, word in ast.iter_fields(node) if isinstance(word, str)}
    if not words.issuperset(bytecode.names_in(code)):  # The file has changed since its import.
        return False
    reader = _Reader(function, fields, classes)
    return all(map(reader.is_quick, nodes))


class _Reader:
    def __init__(
        self, function: FunctionType, fields: Container[object], classes: Collection[type]
    ) -> None:
        self._function, self._fields, self._callables = function, fields, (*_BUILTINS, *classes)
        code = function.__code__
        self._input = code.co_varnames[0]
        self._outside = {*bytecode.names_in(code), *code.co_freevars} - set(code.co_varnames)

    def is_quick(self, node: ast.AST) -> bool:
        match node:
            case ast.Name(name) if name in self._outside:
                value = look_up(self._function, name)
                is_class = isinstance(value, type)  # It may be tested for, and not called.
                return is_class or type(value) in _CONSTANTS or self._is_callable(name)
            case ast.Name(name, context):
                return name != self._input or isinstance(context, ast.Load)
            case ast.Call(ast.Name("hasattr" | "getattr"), [_, field, *_]):
                return isinstance(field, ast.Constant) and field.value in self._fields
            case ast.Call(ast.Name(name)):
                return name in self._outside and self._is_callable(name)
            case ast.Call(ast.Attribute(attr=name)):
                return name == "get" or name in _STRING_METHODS
            case ast.Attribute(owner, "get"):  # Queues and clients have a `get` too.
                return isinstance(owner, ast.Name) and owner.id == self._input
            case ast.Attribute(attr=name):
                return name in self._fields or name in _STRING_METHODS
        return isinstance(node, _SYNTAX)

    def _is_callable(self, name: str) -> bool:
        value = look_up(self._function, name)
        return any(value is each for each in self._callables)
