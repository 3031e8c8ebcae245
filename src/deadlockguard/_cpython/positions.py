"""Says where in a function's source each of its instructions comes from.

From Python 3.11 the interpreter records that. Python 3.10, and any run with `-X no_debug_ranges`,
records only the line, so the rest is worked out here. An instruction whose line leaves room for
doubt gets no position, and nothing is concluded about a frame that stands there.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from functools import lru_cache
from itertools import pairwise
from types import CodeType

from deadlockguard._cpython import bytecode
from deadlockguard._cpython.bytecode import Instruction, Position
from deadlockguard._cpython.source import Definition

#: A frame that awaits stands at one of these, which belong to the instruction before them.
_AWAITING = {"GET_AWAITABLE", "LOAD_CONST", "YIELD_FROM", "SEND", "YIELD_VALUE", "RESUME"}
_CALLS = {"CALL", "CALL_KW", "CALL_METHOD", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_FUNCTION_EX"}
#: In Python 3.10 these come before a call that the source does not show: that of a `with`
#: statement's `__exit__`, or of a comprehension.
_BEFORE_HIDDEN_CALL = {"DUP_TOP", "GET_ITER", "GET_AITER"}


def start_of(node: ast.stmt | ast.expr) -> Position:
    return node.lineno, node.col_offset


def end_of(node: ast.stmt | ast.expr) -> Position:
    return node.end_lineno or 0, node.end_col_offset or 0


@lru_cache(maxsize=256)
def located(code: CodeType, function: Definition) -> list[Instruction]:
    """Return the instructions of `code`, with a position wherever one can be found."""
    steps = bytecode.instructions(code)
    if any(step.start for step in steps):
        return steps
    calls, statements = _calls_made(steps, function), _statements_by_line(function)
    found = []
    node: ast.stmt | ast.expr | None = None
    awaiting = False
    for step in steps:
        awaiting = step.name == "GET_AWAITABLE" or (awaiting and step.name in _AWAITING)
        if not awaiting:
            node = calls.get(step.offset) or _statement_among(statements[step.line])
        found.append(step._replace(start=start_of(node), end=end_of(node)) if node else step)
    return found


def _calls_made(steps: list[Instruction], function: Definition) -> dict[int, ast.Call]:
    """Pair the calls that a line makes with the calls written on it, where their numbers agree."""
    written: dict[int | None, list[ast.Call]] = defaultdict(list)
    unordered: set[int | None] = set()
    for node in function.own_nodes:
        if isinstance(node, ast.Call):
            is_method = isinstance(node.func, ast.Attribute) and not node.keywords
            written[node.func.end_lineno if is_method else node.lineno].append(node)
        elif isinstance(node, ast.IfExp):  # Its test is written second and runs first.
            unordered.update(range(node.lineno, end_of(node)[0] + 1))
    made: dict[int | None, list[int]] = defaultdict(list)
    for before, step in pairwise(steps):
        if step.name in _CALLS and before.name not in _BEFORE_HIDDEN_CALL:
            made[step.line].append(step.offset)
    pairs: dict[int, ast.Call] = {}
    for line, calls in written.items():
        # A `finally` block is compiled once for each way out of its `try`.
        if line not in unordered and len(made[line]) % len(calls) == 0:
            calls.sort(key=end_of)
            pairs |= {at: calls[index % len(calls)] for index, at in enumerate(made[line])}
    return pairs


def _statements_by_line(function: Definition) -> dict[int | None, list[ast.stmt]]:
    """A compound statement stands only on the lines of its header."""
    by_line: dict[int | None, list[ast.stmt]] = defaultdict(list)
    for node in function.own_nodes:
        if isinstance(node, ast.stmt):
            last = end_of(node)[0]
            if body := getattr(node, "body", None):
                last = max(body[0].lineno - 1, node.lineno)
            elif isinstance(node, ast.Match):
                last = end_of(node.subject)[0]
            for line in range(node.lineno, last + 1):
                by_line[line].append(node)
    return by_line


def _statement_among(on_its_line: list[ast.stmt]) -> ast.stmt | None:
    """A header that shares its line with its body comes first, and has entered the least."""
    if len(on_its_line) == 1 or (on_its_line and hasattr(on_its_line[0], "body")):
        return on_its_line[0]
    return None
