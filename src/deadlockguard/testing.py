"""Assertions for your own tests."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import get_args

from deadlockguard._api.validation import validate
from deadlockguard._core.run_blocks import run
from deadlockguard._core.runs import Run
from deadlockguard._model.incident import Kind

__all__ = ["assert_no_incidents", "assert_valid"]


def assert_valid(
    app: object, *, strict: bool = False, acyclic: bool = False, allow: Iterable[str] = ()
) -> None:
    """Fail, with the report, if `app` has an error or, with `strict`, a warning."""
    __tracebackhide__ = True
    report = validate(app, acyclic=acyclic, allow=allow)
    if report.findings if strict else report.errors:
        raise AssertionError(f"Validation failed:\n{report}")


@contextmanager
def assert_no_incidents(*, allow: Iterable[str] = ()) -> Iterator[Run]:
    """Fail if anything started in the block has an incident, even one that a fallback answered.

    `allow` names kinds of incident to let pass. An exception from the block passes through.
    """
    __tracebackhide__ = True
    allowed = [allow] if isinstance(allow, str) else list(allow)
    for kind in allowed:
        if kind not in get_args(Kind):
            kinds = ", ".join(get_args(Kind))
            raise ValueError(f"allow: there is no kind {kind!r}. The kinds are {kinds}.")
    with run() as this:
        yield this
    if incidents := [str(incident) for incident in this.incidents if incident.kind not in allowed]:
        raise AssertionError("\n\n".join(["Expected no incident, but the run had:", *incidents]))
