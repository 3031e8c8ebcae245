"""Finds and breaks hangs, loops and dropped work in teams of agents."""

import importlib
from typing import TYPE_CHECKING, Any

from deadlockguard.endpoint import agent_endpoint
from deadlockguard.errors import (
    DeadlockError,
    GuardError,
    InvalidGraphError,
    LivelockError,
    StallError,
)
from deadlockguard.guarding import guard
from deadlockguard.incidents.record import Incident
from deadlockguard.incidents.store import store_incidents
from deadlockguard.runtime import sharing  # noqa: F401 (gives the watchdog a duty)
from deadlockguard.runtime.activity import heartbeat
from deadlockguard.runtime.blocks import run, used_fallback
from deadlockguard.runtime.degrade import Degrade
from deadlockguard.runtime.locks import Lock, Semaphore
from deadlockguard.runtime.orchestrator import RoundRobin
from deadlockguard.runtime.plain import looks  # noqa: F401 (gives the watchdog its duties)
from deadlockguard.runtime.policy import SKIP, Person, Policy
from deadlockguard.runtime.runs import Run
from deadlockguard.runtime.snapshots import snapshot
from deadlockguard.runtime.values import await_for, provide, wait_for
from deadlockguard.runtime.workers import stuck_threads

if TYPE_CHECKING:
    from deadlockguard.loops.scan import scan
    from deadlockguard.loops.semantic import Semantic
    from deadlockguard.static.findings import Finding, Report
    from deadlockguard.static.prompts import lint_prompts
    from deadlockguard.validation import validate

__all__ = [
    "SKIP",
    "DeadlockError",
    "Degrade",
    "Finding",
    "GuardError",
    "Incident",
    "InvalidGraphError",
    "LivelockError",
    "Lock",
    "Person",
    "Policy",
    "Report",
    "RoundRobin",
    "Run",
    "Semantic",
    "Semaphore",
    "StallError",
    "agent_endpoint",
    "await_for",
    "guard",
    "heartbeat",
    "lint_prompts",
    "provide",
    "run",
    "scan",
    "snapshot",
    "store_incidents",
    "stuck_threads",
    "used_fallback",
    "validate",
    "wait_for",
]

# These load when they are first used, so that a program pays only for what it calls.
_LAZY = {
    "Finding": "static.findings",
    "Report": "static.findings",
    "Semantic": "loops.semantic",
    "lint_prompts": "static.prompts",
    "scan": "loops.scan",
    "validate": "validation",
}

if not TYPE_CHECKING:  # or a misspelt name would pass the type checker

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
