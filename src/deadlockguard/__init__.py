"""Finds and breaks hangs, loops and dropped work in teams of agents."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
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
    from deadlockguard.loops.scan import scan
    from deadlockguard.loops.semantic import Semantic
    from deadlockguard.runtime.activity import heartbeat
    from deadlockguard.runtime.blocks import run, used_fallback
    from deadlockguard.runtime.degrade import Degrade
    from deadlockguard.runtime.locks import Lock, Semaphore
    from deadlockguard.runtime.orchestrator import RoundRobin
    from deadlockguard.runtime.policy import SKIP, Person, Policy
    from deadlockguard.runtime.runs import Run
    from deadlockguard.runtime.snapshots import snapshot
    from deadlockguard.runtime.values import await_for, provide, wait_for
    from deadlockguard.runtime.workers import stuck_threads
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

# A name loads when it is first used, so that a command or a program pays only for what it calls.
_HOMES = {
    "endpoint": "agent_endpoint",
    "errors": "DeadlockError GuardError InvalidGraphError LivelockError StallError",
    "guarding": "guard",
    "incidents.record": "Incident",
    "incidents.store": "store_incidents",
    "loops.scan": "scan",
    "loops.semantic": "Semantic",
    "runtime.activity": "heartbeat",
    "runtime.blocks": "run used_fallback",
    "runtime.degrade": "Degrade",
    "runtime.locks": "Lock Semaphore",
    "runtime.orchestrator": "RoundRobin",
    "runtime.policy": "SKIP Person Policy",
    "runtime.runs": "Run",
    "runtime.snapshots": "snapshot",
    "runtime.values": "await_for provide wait_for",
    "runtime.workers": "stuck_threads",
    "static.findings": "Finding Report",
    "static.prompts": "lint_prompts",
    "validation": "validate",
}

if not TYPE_CHECKING:  # or a misspelt name would pass the type checker

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names.split():
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
