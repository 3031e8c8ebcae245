"""Writes reference.md from the docstrings: python docs/make_reference.py"""

import importlib
import inspect
import re
from pathlib import Path

MODULES = ["", ".langgraph", ".crewai", ".redis", ".testing", ".clauses"]
INTRODUCTION = """\
# API reference

These are all the public names. `python docs/make_reference.py` writes this page from the
docstrings. The keywords that `**settings` and the like stand for are in [Settings](policies.md).
"""


def signature(name, thing):
    """Return a call without its annotations, which name internal types."""
    try:
        found = inspect.signature(thing.__init__ if inspect.isclass(thing) else thing)
    except (TypeError, ValueError):
        return name
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    parameters = [p for p in parameters if p.name not in ("self", "cls")]
    call = found.replace(parameters=parameters, return_annotation=found.empty)
    return name + re.sub(r"<[^<>]*>", "...", str(call))


def own_text(thing):
    is_ours = getattr(thing, "__module__", "").startswith("deadlockguard")
    return inspect.cleandoc(thing.__doc__ or "") if is_ours else ""


def members(kind):
    for name, member in vars(kind).items():
        function = getattr(member, "fget", None) or getattr(member, "__func__", member)
        if name in DOCUMENTED.get(kind.__name__, "").split():
            shown = name if isinstance(member, property) else signature(name, function)
            text = " ".join(own_text(function).split("\n\n")[0].split())
            yield f"- `{shown}`" + (f": {text}" if text else "")


#: The other methods of these classes are for the guard's own use.
DOCUMENTED = {
    "Degrade": "level confirm confirm_all",
    "Incident": "action time_to_recover headline to_dict from_dict",
    "Report": "passed errors warnings to_dict",
    "Semaphore": "acquire release locked",
    "Usage": "tokens",
}
#: Users get these from the guard, and never make one.
NOT_MADE = ("Run", "Incident", "Finding", "Report", "Usage", "Overdue", "Lease")


def entry(name, thing):
    if not callable(thing):
        return f"### `{name}`\n\nThis is the fallback that yields an empty result.\n"
    is_made = name not in NOT_MADE and not name.endswith("Error")
    parts = [f"### `{signature(name, thing) if is_made else name}`", own_text(thing)]
    parts += ["\n".join(members(thing))] if inspect.isclass(thing) else []
    return "\n\n".join(filter(None, parts)) + "\n"


def page():
    parts = [INTRODUCTION]
    for suffix in MODULES:
        module = importlib.import_module(f"deadlockguard{suffix}")
        parts.append(f"## `{module.__name__}`\n")
        names = sorted(module.__all__, key=lambda name: (name[0].isupper(), name.lower()))
        parts += [entry(name, getattr(module, name)) for name in names]
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(page(), "utf-8")
