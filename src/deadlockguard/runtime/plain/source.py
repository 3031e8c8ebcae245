"""What the source says of a frame at its current instruction: which locks it holds and wants.

Source can mislead, so whatever here is in doubt is left out, and `scene` checks the rest.
"""

from __future__ import annotations

import ast
import dis
import linecache
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_TIME_LIMIT = re.compile(r"timeout|fail_after|move_on_after", re.IGNORECASE)

_Place = tuple[int, int]


@dataclass(frozen=True)
class Use:
    """A lock as the source names it."""

    lock: ast.expr
    #: Taken by `with`, and not by `acquire()`.
    by_with: bool
    #: What the block calls `release` on, and the functions that it calls. Either may let go early.
    released: tuple[ast.expr, ...] = ()
    called: tuple[ast.expr, ...] = ()


@dataclass
class Reading:
    held: list[Use] = field(default_factory=list)
    wanted: Use | None = None
    #: Inside a block that will cancel it after a time, such as `asyncio.timeout`.
    bounded: bool = False


def read(frame: FrameType) -> Reading:
    # Equal code objects can come from different files.
    return _read(frame.f_code, frame.f_code.co_filename, frame.f_lasti)


@lru_cache(maxsize=4096)
def _read(code: CodeType, filename: str, offset: int) -> Reading:
    reading = Reading()
    scope = _scopes("".join(linecache.getlines(filename))).get((code.co_name, code.co_firstlineno))
    done = [step for step in dis.get_instructions(code) if step.offset <= offset]
    start = _start(done[-1]) if done else None
    if scope is None or start is None:
        return reading
    for node, before in _around(scope, start):
        if isinstance(node, ast.With | ast.AsyncWith):
            _read_with(node, start, done, reading)
        elif isinstance(node, ast.Try) and start < _end(node.body[-1]):
            _read_try(node, before, reading)
        elif isinstance(node, ast.Expr) and (lock := _acquired(node)) is not None:
            reading.wanted = Use(lock, by_with=False) if "CALL" in done[-1].opname else None
    return reading


@lru_cache(maxsize=32)
def _scopes(text: str) -> dict[tuple[str, int], ast.AST]:
    """The functions in a file, by the name and first line that their code objects have."""
    try:
        module = ast.parse(text)
    except (SyntaxError, ValueError):  # it has changed since it was imported
        return {}
    scopes: dict[tuple[str, int], ast.AST] = {("<module>", 1): module}
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            scopes[node.name, min([node.lineno, *(d.lineno for d in node.decorator_list)])] = node
    return scopes


def _start(step: dis.Instruction) -> _Place | None:
    where = step.positions
    if where is None or where.lineno is None or where.col_offset is None:
        return None
    return where.lineno, where.col_offset


def _begin(node: ast.stmt) -> _Place:
    return node.lineno, node.col_offset


def _end(node: ast.stmt) -> _Place:
    return node.end_lineno or 0, node.end_col_offset or 0


def _around(node: ast.AST, place: _Place) -> Iterator[tuple[ast.stmt, ast.AST | None]]:
    """The statements that contain `place`, outermost first, each with the one before it."""
    for before, child in pairwise([None, *ast.iter_child_nodes(node)]):
        if isinstance(child, ast.ExceptHandler | ast.match_case):
            yield from _around(child, place)
        elif isinstance(child, ast.stmt) and not isinstance(child, _SCOPES):  # noqa: SIM102
            if _begin(child) <= place < _end(child):
                yield child, before
                yield from _around(child, place)


def _read_with(
    node: ast.With | ast.AsyncWith, place: _Place, done: list[dis.Instruction], reading: Reading
) -> None:
    locks = [item.context_expr for item in node.items]
    entered = len(locks)
    if place < _begin(node.body[0]):
        # Before Python 3.12 all the items of one statement have its position, so count them.
        header = _begin(node), _begin(node.body[0])
        entries = [s for s in _entries(done) if header[0] <= (_start(s) or (0, 0)) < header[1]]
        entered = (len(entries) - 1) % len(locks) if entries else 0
        if entries and (entries[-1] is done[-1] or isinstance(node, ast.AsyncWith)):
            reading.wanted = Use(locks[entered], by_with=True)
    for lock in locks[:entered]:
        if isinstance(lock, ast.Call):
            reading.bounded |= bool(_TIME_LIMIT.search(ast.unparse(lock.func)))
        reading.held += _unless_rebound(lock, node.body, by_with=True)


def _entries(steps: list[dis.Instruction]) -> Iterator[dis.Instruction]:
    """The instructions that call `__enter__` or `__aenter__`."""
    for before, step in pairwise(steps):
        if step.opname in ("BEFORE_WITH", "BEFORE_ASYNC_WITH") or (
            before.opname == "LOAD_SPECIAL" and "enter" in before.argrepr  # from Python 3.14
        ):
            yield step


def _read_try(node: ast.Try, before: ast.AST | None, reading: Reading) -> None:
    """`lock.acquire()` followed by a `try` that releases it in its `finally`."""
    lock = _acquired(before)
    if lock is None:
        return
    if f"{ast.unparse(lock)}.release()" in map(ast.unparse, node.finalbody):
        reading.held += _unless_rebound(lock, node.body, by_with=False)


def _acquired(statement: ast.AST | None) -> ast.expr | None:
    """The lock of a statement that is `lock.acquire()`, with nothing to limit its wait."""
    value = statement.value if isinstance(statement, ast.Expr) else None
    match value.value if isinstance(value, ast.Await) else value:
        case ast.Call(func=ast.Attribute(value=lock, attr="acquire"), args=[], keywords=[]):
            return lock
    return None


def _unless_rebound(lock: ast.expr, body: list[ast.stmt], *, by_with: bool) -> list[Use]:
    nodes = [node for statement in body for node in ast.walk(statement)]
    parts = {_stem(node) for node in ast.walk(lock) if isinstance(node, ast.expr)}
    for node in nodes:
        assigned = not isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
        if assigned and isinstance(node, ast.expr) and _stem(node) in parts:
            return []
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    released = tuple(node.value for node in attributes if node.attr in ("release", "__exit__"))
    called = tuple(node.func for node in nodes if isinstance(node, ast.Call))
    return [Use(lock, by_with, released, called)]


def _stem(node: ast.expr) -> str:
    """Any item of a container may be the one that was taken, whatever its key looks like."""
    return f"{ast.unparse(node.value)}[]" if isinstance(node, ast.Subscript) else ast.unparse(node)
