"""The one index of source code: it finds the syntax that a code object was compiled from.

Guarantees:

- Nothing is imported or run, and a file is parsed once however many of its functions are asked for.
- Parsing shows no warning, and leaves the warnings of other threads as they were.
- Where there is no source, or it is unclear which function is meant, the answer is None.

A file may have been edited since it was imported, so callers must check what they conclude.
"""

from __future__ import annotations

import ast
import linecache
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from types import CodeType
from typing import Any

from deadlockguard._cpython import bytecode, collector

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_FILENAME = "<read by deadlockguard>"
_IGNORE_OURS = ("ignore", None, Warning, re.compile(re.escape(_FILENAME)), 0)


def parse(text: str | bytes) -> ast.Module:
    """Parse without repeating the warnings that importing the file has already given.

    `warnings.catch_warnings` would swap the filters of every thread, and `filterwarnings` would
    make warnings that were shown once appear again. This filter matches only our own parsing.
    """
    filters: Any = warnings.filters
    with collector.paused():  # `ast.parse` fails if another thread parses in the middle of it.
        filters.insert(0, _IGNORE_OURS)
        try:
            return ast.parse(text, _FILENAME)
        finally:
            with suppress(ValueError):  # Another thread has reset the filters.
                filters.remove(_IGNORE_OURS)


@dataclass(frozen=True, eq=False)
class Definition:
    """A function, or the top level of a module."""

    node: Function | ast.Module
    file: SourceFile
    #: The outermost function that holds it, which may be itself.
    outermost: ast.AST
    #: The innermost class that holds it. Its private names are mangled with this one.
    class_name: str | None = None

    @cached_property
    def own_nodes(self) -> list[ast.AST]:
        """Its syntax in order, without the insides of the functions and classes defined in it."""
        nodes = []
        body = self.node.body
        stack: list[ast.AST] = [*reversed(body)] if isinstance(body, list) else [body]
        while stack:
            nodes.append(node := stack.pop())
            if not isinstance(node, Function | ast.ClassDef):
                stack += [*ast.iter_child_nodes(node)][::-1]
        return nodes


@dataclass(eq=False)
class SourceFile:
    #: The key is the name and the first line that the code object has.
    definitions: dict[tuple[str, int], list[Definition]] = field(default_factory=dict)
    #: The names that some function declares `global`.
    globals_set: set[str] = field(default_factory=set)


def definition(code: CodeType) -> Definition | None:
    # Code objects from different files can compare equal.
    return _definition(code, code.co_filename)


@lru_cache(maxsize=bytecode.MOST_CACHED)
def _definition(code: CodeType, filename: str) -> Definition | None:
    found = read_file(filename).definitions.get((code.co_name, code.co_firstlineno), [])
    if len(found) > 1:  # Lambdas share a line, and are told apart by the words in them.
        words = _compiled_words(code)
        alike = (each for each in found if _written_words(each.node) == words)
        found = list({ast.dump(each.node): each for each in alike}.values())
    return found[0] if len(found) == 1 else None


def _compiled_words(code: CodeType) -> set[str]:
    words: set[str] = set()
    for part in [code, *bytecode.constants_in(code)]:
        if isinstance(part, CodeType):
            words.update(part.co_names, part.co_varnames, part.co_freevars, part.co_cellvars)
        elif isinstance(part, str):
            words.add(part)
    return set(filter(str.isidentifier, words))


def _written_words(function: Any) -> set[str]:
    """Defaults are left out, because the enclosing code evaluates them."""
    parameters = [node for node in ast.iter_child_nodes(function.args) if isinstance(node, ast.arg)]
    body = function.body if isinstance(function.body, list) else [function.body]
    nodes = [*parameters, *(node for part in body for node in ast.walk(part))]
    values = (value for node in nodes for _, value in ast.iter_fields(node))
    return {value for value in values if isinstance(value, str) and value.isidentifier()}


def read_file(filename: str) -> SourceFile:
    if filename == "<string>" and sys.argv[:1] == ["-c"]:
        return _index(_command_line())
    linecache.checkcache(filename)
    return _index(_Lines(linecache.getlines(filename)))


@dataclass(frozen=True, eq=False)
class _Lines:
    """A file's lines as a cache key. linecache makes a new list whenever the file changes."""

    lines: list[str]

    def __hash__(self) -> int:
        return id(self.lines)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Lines) and other.lines is self.lines


@cache
def _command_line() -> _Lines:
    return _Lines(sys.orig_argv[-len(sys.argv) :][:1])


@lru_cache(maxsize=32)
def _index(text: _Lines) -> SourceFile:
    file = SourceFile()
    try:
        module = parse("".join(text.lines))
    except (SyntaxError, ValueError, RecursionError):  # It has changed since it was imported.
        return file
    file.definitions["<module>", 1] = [Definition(module, file, module)]
    for node, outermost, class_name in _walk(module):
        if isinstance(node, Function):
            line = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
            found = file.definitions.setdefault((getattr(node, "name", "<lambda>"), line), [])
            found.append(Definition(node, file, outermost or node, class_name))
        elif isinstance(node, ast.Global):
            file.globals_set.update(node.names)
    return file


def _walk(module: ast.Module) -> Iterator[tuple[ast.AST, ast.AST | None, str | None]]:
    """Yield each node with the outermost function and the innermost class around it."""
    stack: list[tuple[ast.AST, ast.AST | None, str | None]] = [(module, None, None)]
    while stack:
        yield stack[-1]
        node, outermost, class_name = stack.pop()
        if isinstance(node, Function):
            outermost = outermost or node
        elif isinstance(node, ast.ClassDef):
            class_name = node.name
        stack += ((child, outermost, class_name) for child in ast.iter_child_nodes(node))
