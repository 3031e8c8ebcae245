"""What the source says of a function at one point in it: which locks it holds and wants.

Source can mislead, so whatever here is in doubt is left out, and `scene` checks the rest.
"""

from __future__ import annotations

import ast
import dis
import linecache
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType

from deadlockguard._cpython import collector

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_TIME_LIMIT = re.compile(r"timeout|fail_after|move_on_after", re.IGNORECASE)
_TAKING = ("acquire", "__enter__", "__aenter__")
_LETTING_GO = ("release", "__exit__", "__aexit__")
#: The arguments with which `acquire` still waits for ever.
_UNLIMITED = {"True", "blocking=True", "-1", "timeout=-1"}

_Place = tuple[int, int]


@dataclass(frozen=True)
class Use:
    """A lock, or something that may hold one, as the source names it."""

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
    #: The call that made that block, if it is the innermost, so that nothing was taken inside it.
    last_limit: ast.Call | None = None


def read(frame: FrameType) -> Reading:
    # Equal code objects can come from different files.
    return _read(frame.f_code, frame.f_code.co_filename, frame.f_lasti)


@lru_cache(maxsize=4096)
def _read(code: CodeType, filename: str, offset: int) -> Reading:
    done = [step for step in dis.get_instructions(code) if step.offset <= offset]
    function, place = _definition(code), _start(done[-1]) if done else None
    if function is None or place is None:
        return Reading()
    reading = _read_at(function, place, done)
    step, where = done[-1].opname, done[-1].positions
    if where and not reading.wanted and ("CALL" in step or step in ("YIELD_VALUE", "RESUME")):
        for node in _own_nodes(function):
            if _end(node) == (where.end_lineno, where.end_col_offset) and (lock := _taken_by(node)):
                reading.wanted = Use(lock, by_with=False)
    return reading


@lru_cache(maxsize=4096)
def may_limit_time(code: CodeType) -> bool:
    """False for nearly all code that sets no time limit, without the cost of reading its source."""
    return any(map(_TIME_LIMIT.search, code.co_names + code.co_freevars))


def held_at_yield(code: CodeType) -> list[Use]:
    """What a context manager's generator holds, if it can be suspended in one place only."""
    function = _definition(code)
    yields = [node for node in _own_nodes(function) if isinstance(node, ast.Yield)]
    return _read_at(function, _begin(yields[0]), []).held if function and len(yields) == 1 else []


def held_on_return(code: CodeType) -> list[Use]:
    """What a function such as `__enter__` takes on every path, and does not give back."""
    function = _definition(code)
    if function is None:
        return []
    nodes = _own_nodes(function)
    first_way_out = min((_end(n) for n in nodes if isinstance(n, ast.Return)), default=None)
    return [
        use
        for statement in function.body
        if (lock := _taken_in(statement)) and _end(statement) <= (first_way_out or _end(statement))
        for use in _unless_rebound(lock, _from(_end(statement), nodes), by_with=False)
    ]


def releases_only_its_own(code: CodeType) -> bool:
    """Whether a function releases nothing but what it has acquired further up."""
    nodes = [node for node in _own_nodes(_definition(code)) if isinstance(node, ast.Attribute)]
    taken = [(ast.unparse(n.value), _begin(n)) for n in nodes if n.attr == "acquire"]
    return bool(taken) and all(
        any(lock == ast.unparse(node.value) and place < _begin(node) for lock, place in taken)
        for node in nodes
        if node.attr == "release"
    )


def is_rebound_somewhere(lock: ast.expr, filename: str) -> bool:
    """Whether a file, other than in setting things up, assigns a name that `lock` is reached by."""
    parts = {getattr(n, "attr", None) or getattr(n, "id", None) for n in ast.walk(lock)}
    for (name, _), function in _definitions(_text(filename)).items():
        for node in () if name in ("<module>", "__init__") else ast.walk(function):
            match node:
                case ast.Attribute(attr=part, ctx=ast.Store()) if part in parts:
                    return True
                case ast.Call(ast.Name("setattr"), [_, ast.Constant(given), _]) if given in parts:
                    return True
                case ast.Global(names) | ast.Nonlocal(names) if parts.intersection(names):
                    return True
    return False


def returned(code: CodeType) -> list[ast.expr]:
    return [n.value for n in _own_nodes(_definition(code)) if isinstance(n, ast.Return) and n.value]


def assigned(code: CodeType, target: str) -> list[ast.expr]:
    """The values that a function gives to `target`, such as "lock" or "self.lock"."""
    return [
        node.value
        for node in _own_nodes(_definition(code))
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value
        if target
        in map(ast.unparse, node.targets if isinstance(node, ast.Assign) else [node.target])
    ]


_Definition = ast.Module | ast.FunctionDef | ast.AsyncFunctionDef


def _definition(code: CodeType) -> _Definition | None:
    return _definition_in(code, code.co_filename)


@lru_cache(maxsize=4096)
def _definition_in(code: CodeType, filename: str) -> _Definition | None:
    return _definitions(_text(filename)).get((code.co_name, code.co_firstlineno))


def _text(filename: str) -> str:
    if filename == "<string>" and sys.argv[:1] == ["-c"]:
        return "".join(sys.orig_argv[-len(sys.argv) :][:1])
    return "".join(linecache.getlines(filename))


@lru_cache(maxsize=32)
def _definitions(text: str) -> dict[tuple[str, int], _Definition]:
    """The functions in a file, by the name and first line that their code objects have."""
    try:
        module = collector.parse(text)
    except (SyntaxError, ValueError):  # it has changed since it was imported
        return {}
    found: dict[tuple[str, int], _Definition] = {("<module>", 1): module}
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            found[node.name, min([node.lineno, *(d.lineno for d in node.decorator_list)])] = node
    return found


@lru_cache(maxsize=256)
def _own_nodes(function: _Definition | None) -> list[ast.stmt | ast.expr]:
    """Its statements and expressions, without those of the functions defined in it."""
    nodes: list[ast.AST] = list(function.body) if function else []
    for node in nodes:
        if not isinstance(node, _SCOPES):
            nodes.extend(ast.iter_child_nodes(node))
    return [node for node in nodes if isinstance(node, ast.stmt | ast.expr)]


def _start(step: dis.Instruction) -> _Place | None:
    where = step.positions
    if where is None or where.lineno is None or where.col_offset is None:
        return None
    return where.lineno, where.col_offset


def _begin(node: ast.stmt | ast.expr) -> _Place:
    return node.lineno, node.col_offset


def _end(node: ast.stmt | ast.expr) -> _Place:
    return node.end_lineno or 0, node.end_col_offset or 0


def _from(place: _Place, nodes: list[ast.stmt | ast.expr]) -> list[ast.AST]:
    return [node for node in nodes if _begin(node) >= place]


def _around(node: ast.AST, place: _Place) -> Iterator[tuple[ast.stmt, list[ast.stmt]]]:
    """The statements that contain `place`, outermost first, each with those before it."""
    for block in (value for _, value in ast.iter_fields(node) if isinstance(value, list)):
        for index, child in enumerate(block):
            if isinstance(child, ast.ExceptHandler | ast.match_case):
                yield from _around(child, place)
            elif isinstance(child, ast.stmt) and _begin(child) <= place < _end(child):
                yield child, block[:index]
                yield from () if isinstance(child, _SCOPES) else _around(child, place)


def _read_at(function: _Definition, place: _Place, done: list[dis.Instruction]) -> Reading:
    reading = Reading()
    for node, earlier in _around(function, place):
        by_hand: list[tuple[ast.expr | None, _Place]] = [(_taken_in(s), _end(s)) for s in earlier]
        if isinstance(node, ast.If) and _begin(node.body[0]) <= place < _end(node.body[-1]):
            by_hand.append((_taken_by(node.test, limited=True), _end(node.test)))
        for lock, since in by_hand:
            if lock and (uses := _held_by_hand(function, lock, since, place)):
                reading.held += uses
                reading.last_limit = None
        if isinstance(node, ast.With | ast.AsyncWith):
            _read_with(node, place, done, reading)
    return reading


def _read_with(
    node: ast.With | ast.AsyncWith, place: _Place, done: list[dis.Instruction], reading: Reading
) -> None:
    entered = len(node.items)
    if place < _begin(node.body[0]):
        # Before Python 3.12 all the items of one statement have its position, so count them.
        header = _begin(node), _begin(node.body[0])
        entries = [s for s in _entries(done) if header[0] <= (_start(s) or (0, 0)) < header[1]]
        leaving = [s for s in done if header[1] <= (_start(s) or (0, 0)) < _end(node)]
        entered = (len(entries) - 1) % len(node.items) if entries else 0
        if entries and leaving and leaving[-1].offset > entries[-1].offset:
            entered = min(len(node.items) - 1, 1)  # they are being left, and the first goes last
        elif entries and (entries[-1] is done[-1] or isinstance(node, ast.AsyncWith)):
            reading.wanted = Use(node.items[entered].context_expr, by_with=True)
    body = [inner for statement in node.body for inner in ast.walk(statement)]
    for item in node.items[:entered]:
        lock = item.context_expr
        maker = ast.unparse(lock.func) if isinstance(lock, ast.Call) else ""
        is_limit = bool(_TIME_LIMIT.search(maker))
        reading.bounded |= is_limit
        reading.last_limit = lock if is_limit and isinstance(lock, ast.Call) else None
        if maker.endswith("ExitStack") and item.optional_vars:
            lock = item.optional_vars
        reading.held += _unless_rebound(lock, body, by_with=True)


def _entries(steps: list[dis.Instruction]) -> Iterator[dis.Instruction]:
    """The instructions that call `__enter__` or `__aenter__`."""
    for before, step in pairwise(steps):
        if step.opname in ("BEFORE_WITH", "BEFORE_ASYNC_WITH") or (
            before.opname == "LOAD_SPECIAL" and "enter" in before.argrepr  # from Python 3.14
        ):
            yield step


def _held_by_hand(function: _Definition, lock: ast.expr, since: _Place, now: _Place) -> list[Use]:
    """A lock that was acquired earlier counts only if the function has yet to release it."""
    nodes, release = _own_nodes(function), f"{ast.unparse(lock)}.release"
    if release not in (ast.unparse(n) for n in _from(now, nodes) if isinstance(n, ast.Attribute)):
        return []
    # All of a loop may have run already.
    around = [node for node, _ in _around(function, now) if _begin(node) >= since]
    loops = [node for node in around if isinstance(node, ast.For | ast.AsyncFor | ast.While)]
    until = max([now, *map(_end, loops)])
    return _unless_rebound(lock, [n for n in nodes if since <= _begin(n) <= until], by_with=False)


def _taken_in(statement: ast.stmt) -> ast.expr | None:
    is_simple = isinstance(statement, ast.Expr | ast.Assign | ast.Return)
    return _taken_by(statement.value) if is_simple else None  # type: ignore[attr-defined]


def _taken_by(call: ast.AST | None, *, limited: bool = False) -> ast.expr | None:
    """The lock in `lock.acquire()`. Unless `limited`, nothing may limit its wait."""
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
    """As `shared["count"]` is beside `shared["lock"]`."""
    match node, lock:
        case ast.Subscript(one, ast.Constant(key)), ast.Subscript(other, ast.Constant(lock_key)):
            return key != lock_key and ast.unparse(one) == ast.unparse(other)
    return False


def _stem(node: ast.expr) -> str:
    """Any item of a container may be the one that was taken, whatever its key looks like."""
    return f"{ast.unparse(node.value)}[]" if isinstance(node, ast.Subscript) else ast.unparse(node)
