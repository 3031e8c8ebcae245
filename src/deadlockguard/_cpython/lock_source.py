"""Reads from a function's source which locks it holds, and which it wants, at one point in it.

Source can mislead, so whatever is in doubt is left out here, and the caller checks the rest against
the real locks. Every result is syntax: `evaluate` finds the objects that it names.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FrameType

from deadlockguard._cpython import positions, source
from deadlockguard._cpython.bytecode import Instruction, Position
from deadlockguard._cpython.positions import end_of, start_of
from deadlockguard._cpython.source import Definition

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_TAKING = ("acquire", "__enter__", "__aenter__")
_LETTING_GO = ("release", "__exit__", "__aexit__")
#: The arguments with which `acquire` still waits for ever.
_UNLIMITED = {"True", "blocking=True", "-1", "timeout=-1"}
#: A frame that is inside a call, or awaits its result, stands at an instruction with one of these.
_CALLING = ("CALL", "YIELD", "RESUME", "SEND", "LOAD_CONST")


@dataclass(frozen=True)
class Use:
    """A lock, or something that may hold one, as the source names it."""

    lock: ast.expr
    #: Whether it was taken by `with`, and not by `acquire()`.
    by_with: bool
    #: What the block calls `release` on, and the functions that it calls. Either may let go early.
    released: tuple[ast.expr, ...] = ()
    called: tuple[ast.expr, ...] = ()


@dataclass
class Reading:
    held: list[Use] = field(default_factory=list)
    wanted: Use | None = None
    #: All that it has entered or acquired, whether a lock or not, with the innermost last.
    entered: list[ast.expr] = field(default_factory=list)


def read(frame: FrameType) -> Reading:
    # Equal code objects can come from different files.
    return _read(frame.f_code, frame.f_code.co_filename, frame.f_lasti)


@lru_cache(maxsize=4096)
def _read(code: CodeType, filename: str, offset: int) -> Reading:
    function = source.definition(code)
    if function is None:
        return Reading()
    done = [step for step in positions.located(code, function) if step.offset <= offset]
    if not done or done[-1].start is None:
        return Reading()
    reading = _read_at(function, done[-1].start, done)
    if not reading.wanted and any(word in done[-1].name for word in _CALLING):
        for node in _own_nodes(function):
            if end_of(node) == done[-1].end and (lock := _taken_by(node)):
                reading.wanted = Use(lock, by_with=False)
    return reading


def read_at_yield(code: CodeType) -> Reading:
    """Read a context manager's generator, if it can be suspended in one place only."""
    return _read_at_yield(source.definition(code))


@lru_cache(maxsize=256)
def _read_at_yield(function: Definition | None) -> Reading:
    yields = [node for node in _own_nodes(function) if isinstance(node, ast.Yield)]
    if function is None or len(yields) != 1:
        return Reading()
    return _read_at(function, start_of(yields[0]), [])


def held_on_return(code: CodeType) -> list[Use]:
    """Return what a function such as `__enter__` takes on every path and keeps."""
    function = source.definition(code)
    if function is None or isinstance(function.node, ast.Lambda):
        return []
    nodes = _own_nodes(function)
    first_way_out = min((end_of(n) for n in nodes if isinstance(n, ast.Return)), default=None)
    return [
        use
        for statement in function.node.body
        if (lock := _taken_in(statement))
        and end_of(statement) <= (first_way_out or end_of(statement))
        for use in _unless_rebound(lock, _from(end_of(statement), nodes), by_with=False)
    ]


def releases_only_its_own(code: CodeType) -> bool:
    """Tell whether a function releases nothing but what it has acquired further up."""
    nodes = [
        node for node in _own_nodes(source.definition(code)) if isinstance(node, ast.Attribute)
    ]
    taken = [(ast.unparse(n.value), start_of(n)) for n in nodes if n.attr == "acquire"]
    return bool(taken) and all(
        any(lock == ast.unparse(node.value) and place < start_of(node) for lock, place in taken)
        for node in nodes
        if node.attr == "release"
    )


def is_rebound_somewhere(lock: ast.expr, filename: str) -> bool:
    """Tell whether a function other than `__init__` assigns a name that leads to `lock`."""
    parts = {getattr(n, "attr", None) or getattr(n, "id", None) for n in ast.walk(lock)}
    for (name, _), found in source.read_file(filename).definitions.items():
        for node in () if name in ("<module>", "__init__") else ast.walk(found[0].node):
            match node:
                case ast.Attribute(attr=part, ctx=ast.Store()) if part in parts:
                    return True
                case ast.Call(ast.Name("setattr"), [_, ast.Constant(given), _]) if given in parts:
                    return True
                case ast.Global(names) | ast.Nonlocal(names) if parts.intersection(names):
                    return True
    return False


def returned(code: CodeType) -> list[ast.expr]:
    function = source.definition(code)
    if function and isinstance(function.node, ast.Lambda):
        return [function.node.body]
    return [n.value for n in _own_nodes(function) if isinstance(n, ast.Return) and n.value]


def assigned(code: CodeType, target: str) -> list[ast.expr]:
    """Return the values that a function gives to `target`, such as "lock" or "self.lock"."""
    return [
        node.value
        for node in _own_nodes(source.definition(code))
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value
        if target
        in map(ast.unparse, node.targets if isinstance(node, ast.Assign) else [node.target])
    ]


@lru_cache(maxsize=256)
def _own_nodes(function: Definition | None) -> list[ast.stmt | ast.expr]:
    nodes = function.own_nodes if function else []
    return [node for node in nodes if isinstance(node, ast.stmt | ast.expr)]


def _from(place: Position, nodes: list[ast.stmt | ast.expr]) -> list[ast.AST]:
    return [node for node in nodes if start_of(node) >= place]


def _around(node: ast.AST, place: Position) -> Iterator[tuple[ast.stmt, list[ast.stmt]]]:
    """Yield the statements that contain `place`, outermost first, each with those before it."""
    for block in (value for _, value in ast.iter_fields(node) if isinstance(value, list)):
        for index, child in enumerate(block):
            if isinstance(child, ast.ExceptHandler | ast.match_case):
                yield from _around(child, place)
            elif isinstance(child, ast.stmt) and start_of(child) <= place < end_of(child):
                yield child, block[:index]
                yield from () if isinstance(child, _SCOPES) else _around(child, place)


def _read_at(function: Definition, place: Position, done: list[Instruction]) -> Reading:
    reading = Reading()
    for node, earlier in _around(function.node, place):
        by_hand: list[tuple[ast.expr | None, Position]] = [
            (_taken_in(s), end_of(s)) for s in earlier
        ]
        if isinstance(node, ast.If) and start_of(node.body[0]) <= place < end_of(node.body[-1]):
            by_hand.append((_taken_by(node.test, limited=True), end_of(node.test)))
        for lock, since in by_hand:
            if lock and (uses := _held_by_hand(function, lock, since, place)):
                reading.held += uses
                reading.entered.append(lock)
        if isinstance(node, ast.With | ast.AsyncWith):
            _read_with(node, place, done, reading)
    return reading


def _read_with(
    node: ast.With | ast.AsyncWith, place: Position, done: list[Instruction], reading: Reading
) -> None:
    entered = len(node.items)
    if place < start_of(node.body[0]):
        # Before Python 3.12 all the items of one statement have its position, so count them.
        header = start_of(node), start_of(node.body[0])
        entries = [s for s in done if s.enters and header[0] <= (s.start or (0, 0)) < header[1]]
        leaving = [s for s in done if header[1] <= (s.start or (0, 0)) < end_of(node)]
        entered = (len(entries) - 1) % len(node.items) if entries else 0
        if entries and leaving and leaving[-1].offset > entries[-1].offset:
            entered = min(len(node.items) - 1, 1)  # They are being left, the first one last.
        elif entries and any("CALL" in s.name for s in done if s.offset > entries[-1].offset):
            entered = len(entries) % len(node.items)  # The next item is being made.
        elif entries and (entries[-1] is done[-1] or isinstance(node, ast.AsyncWith)):
            reading.wanted = Use(node.items[entered].context_expr, by_with=True)
    body = [inner for statement in node.body for inner in ast.walk(statement)]
    for item in node.items[:entered]:
        lock = item.context_expr
        reading.entered.append(lock)
        is_stack = isinstance(lock, ast.Call) and ast.unparse(lock.func).endswith("ExitStack")
        if is_stack and item.optional_vars:
            lock = item.optional_vars
        reading.held += _unless_rebound(lock, body, by_with=True)


def _held_by_hand(
    function: Definition, lock: ast.expr, since: Position, now: Position
) -> list[Use]:
    """A lock that was acquired earlier counts only if the function has yet to release it."""
    nodes, release = _own_nodes(function), f"{ast.unparse(lock)}.release"
    if release not in (ast.unparse(n) for n in _from(now, nodes) if isinstance(n, ast.Attribute)):
        return []
    # All of a loop may have run already.
    around = [node for node, _ in _around(function.node, now) if start_of(node) >= since]
    loops = [node for node in around if isinstance(node, ast.For | ast.AsyncFor | ast.While)]
    until = max([now, *map(end_of, loops)])
    return _unless_rebound(lock, [n for n in nodes if since <= start_of(n) <= until], by_with=False)


def _taken_in(statement: ast.stmt) -> ast.expr | None:
    is_simple = isinstance(statement, ast.Expr | ast.Assign | ast.Return)
    return _taken_by(statement.value) if is_simple else None  # type: ignore[attr-defined]


def _taken_by(call: ast.AST | None, *, limited: bool = False) -> ast.expr | None:
    """Return the lock in `lock.acquire()`. Unless `limited`, nothing may limit its wait."""
    match call.value if isinstance(call, ast.Await) else call:
        case ast.Call(ast.Attribute(lock, method), args, keywords) if method in _TAKING:
            if limited or {ast.unparse(given) for given in (*args, *keywords)} <= _UNLIMITED:
                return lock
    return None


def _unless_rebound(lock: ast.expr, nodes: list[ast.AST], *, by_with: bool) -> list[Use]:
    parts = {_stem(node) for node in ast.walk(lock) if isinstance(node, ast.expr)}
    for node in nodes:
        is_assigned = not isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
        is_part = is_assigned and isinstance(node, ast.expr) and _stem(node) in parts
        if is_part and not _is_another_item(node, lock):
            return []
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    released = tuple(node.value for node in attributes if node.attr in _LETTING_GO)
    called = tuple(node.func for node in nodes if isinstance(node, ast.Call))
    return [Use(lock, by_with, released, called)]


def _is_another_item(node: ast.AST, lock: ast.expr) -> bool:
    """Tell whether the two are different items, as `shared["count"]` and `shared["lock"]` are."""
    match node, lock:
        case ast.Subscript(one, ast.Constant(key)), ast.Subscript(other, ast.Constant(lock_key)):
            return key != lock_key and ast.unparse(one) == ast.unparse(other)
    return False


def _stem(node: ast.expr) -> str:
    """Any item of a container may be the one that was taken, whatever its key looks like."""
    return f"{ast.unparse(node.value)}[]" if isinstance(node, ast.Subscript) else ast.unparse(node)
