"""`--require-timeouts`: every node and task must have a deadline."""

import importlib

from deadlockguard._cli.check.subject import BadTarget, Subject
from deadlockguard._model.findings import Finding
from deadlockguard._model.frameworks import framework_of


def missing_timeouts(subject: Subject) -> list[Finding]:
    framework = framework_of(subject.app)
    if framework is None:
        if not subject.topology.nodes:  # It was refused as it was built, and that is reported.
            return []
        raise BadTarget(
            f"{subject.name}: config files alone cannot show a deadline. For --require-timeouts, "
            "name the guarded object, as module:attr or file.py:attr."
        )
    adapter = importlib.import_module(f"deadlockguard.{framework}._deadlines")
    try:
        deadlines = adapter.deadlines(subject.app)
    except ValueError as error:  # A builder is compiled to see its deadlines.
        raise BadTarget(f"{subject.name} does not compile, so it has no deadlines.") from error
    return [
        subject.topology.finding(
            "no-timeout",
            "error",
            [name],
            f"{name} has no deadline, so it can hang for ever.",
            f"Use guard(app, timeout=...), or per={{{name!r}: Policy(timeout=...)}}.",
        )
        for name, seconds in deadlines.items()
        if seconds is None
    ]
