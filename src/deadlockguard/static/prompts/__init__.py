"""Finds prompts that tell agents to wait for each other."""

import re
from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

from deadlockguard.static.findings import Finding, Report

_WAIT = re.compile(r"(?<!not )\b(?:wait for|until) [^.]{1,200}", re.I)


def lint_prompts(prompts: Mapping[str, str], *, llm: Any = None) -> Report:
    """Report the agents whose prompts tell them to wait for each other."""
    waits = {
        agent: {b: c for c in _WAIT.findall(text) for b in prompts if b != agent and b in c}
        for agent, text in prompts.items()
    }
    try:
        TopologicalSorter(waits).prepare()
    except CycleError as error:
        ring = error.args[1][:0:-1]
        pairs = zip(ring, ring[1:] + ring[:1], strict=True)
        message = "; ".join(f'{a} waits for {b}: "{waits[a][b]}"' for a, b in pairs)
        return Report([Finding("prompt-wait-cycle", "warning", ring, message, "Fix an order.")])
    return Report()
