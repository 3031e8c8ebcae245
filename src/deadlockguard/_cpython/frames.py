"""Reads the variables of a frame, and the call that it is making, without changing either.

Before Python 3.13, `frame.f_locals` refills the very dict that `locals()` returned to the frame's
own code, and that dict then keeps deleted objects alive. So nothing else reads `f_locals`.
"""

from __future__ import annotations

import dis
import inspect
import sys
from functools import lru_cache, reduce
from itertools import pairwise
from types import CodeType, FrameType, MemberDescriptorType
from typing import Any, NamedTuple

from deadlockguard._cpython import collector

#: Code that mentions one of these may be holding its dict of variables.
_SEE_LOCALS = frozenset({"locals", "vars", "eval", "exec"})
_LOAD_NAME = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")
_LOAD_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_ENTER_WITH = ("BEFORE_WITH", "SETUP_WITH", "COPY")


def locals_of(frame: FrameType) -> dict[str, Any]:
    """Return a copy of a frame's variables. It is empty where reading them would change them."""
    code = frame.f_code
    with collector.paused():
        if sys.version_info >= (3, 13) or not code.co_flags & inspect.CO_OPTIMIZED:
            return dict(frame.f_locals)
        if not _SEE_LOCALS.isdisjoint(code.co_names):
            return {}
        variables = frame.f_locals
        found = variables.copy()
        # After each event, a tracer writes that dict back to the frame, gaps included.
        if frame.f_trace is None and sys.getprofile() is None:
            variables.clear()
        return found


def set_local(frame: FrameType, name: str, value: object) -> None:
    """Change a variable of a frame of this thread, as a debugger would."""
    with collector.paused():
        frame.f_locals[name] = value
        if sys.version_info < (3, 13):
            import ctypes

            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


class Callee(NamedTuple):
    """What a frame is calling. For `sock.recv(1)`, `holder` is the socket."""

    name: str = ""
    holder: Any = None
    #: This is the function, if it was called by a name with no dot.
    named: Any = None

    def function(self) -> Any:
        return self.named if self.holder is None else _attribute(self.holder, self.name)


def callee_of(frame: FrameType) -> Callee:
    """Return the function that a frame is calling, if it was reached by a dotted name.

    A call into C leaves no frame, so this is the only way to tell a sleep from a prompt.
    """
    kind, names = _dotted_name(frame.f_code, frame.f_lasti)
    if not names:
        return Callee()
    scopes = [] if kind == "LOAD_GLOBAL" else [locals_of(frame)]
    scopes += [frame.f_globals, frame.f_builtins] if kind in ("LOAD_GLOBAL", "LOAD_NAME") else []
    found = next((scope[names[0]] for scope in scopes if names[0] in scope), None)
    if len(names) == 1:
        return Callee(names[0], named=found)
    return Callee(names[-1], reduce(_attribute, names[1:-1], found))


def _attribute(holder: object, name: str) -> Any:
    found = inspect.getattr_static(holder, name, None)
    if type(found) is not MemberDescriptorType:
        return found
    try:
        return found.__get__(holder)
    except (AttributeError, TypeError):
        return None


@lru_cache(maxsize=1024)
def _dotted_name(code: CodeType, offset: int) -> tuple[str, tuple[str, ...]]:
    """Walk back from a call to where its expression starts, and read the names there."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    last = sum(step.offset <= offset for step in steps) - 1
    last += steps[last].opname == "PRECALL"
    if not steps[last].opname.startswith("CALL"):
        return "", ()
    first, depth = last + 1, 0
    while depth < 1 and first > 0:
        first -= 1
        depth += dis.stack_effect(steps[first].opcode, steps[first].arg)
    first += steps[first].opname == "PUSH_NULL"
    start = steps[first]
    if not start.opname.startswith(_LOAD_NAME):
        return "", ()
    names = [start.argval[-1] if isinstance(start.argval, tuple) else start.argval]
    for step in steps[first + 1 :]:
        if step.opname not in _LOAD_ATTRIBUTE:
            break
        names.append(step.argval)
    return start.opname, tuple(names)


def keeps_to_itself(frame: FrameType, thing: object, makers: frozenset[str]) -> bool:
    """Tell whether a frame made `thing` with one of `makers`, and only ever calls its methods."""
    code = frame.f_code
    names = [name for name, value in locals_of(frame).items() if value is thing]
    if len(names) != 1 or makers.isdisjoint(code.co_names) or names[0] not in code.co_varnames:
        return False
    steps = list(dis.get_instructions(code))
    stores = 0
    for step, following in pairwise(steps):
        used = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        if "_FAST" not in step.opname or names[0] not in used:
            continue
        is_store = step.opname.startswith("STORE_FAST") and used[0] == names[0]
        stores += is_store
        is_load = "LOAD_FAST" in step.opname and (not is_store or used[1:] == used[:1])
        is_own_use = used[-1] == names[0] and following.opname in _LOAD_ATTRIBUTE + _ENTER_WITH
        if is_load and not is_own_use:
            return False
    return stores == 1 and names[0] not in code.co_cellvars
