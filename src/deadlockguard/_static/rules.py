"""Runs every rule over a topology and the topologies nested in it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from deadlockguard._model.findings import Finding, ring
from deadlockguard._model.graphs import distinct_cycles
from deadlockguard._model.topology import Topology
from deadlockguard._static.branches import follow_lap
from deadlockguard._static.endless import endless_loops
from deadlockguard._static.waits import exclusive_joins, live_nodes, never_started

RULES = (
    "wait-cycle",
    "dead-join",
    "endless-loop",
    "missing-context",
    "unknown-target",
    "unreachable",
    "double-run",
    "agent-collision",
    "prompt-wait-cycle",
    "cycle",
)
_MOST_CYCLES = 10


def allowed_rules(allow: str | Iterable[str]) -> frozenset[str]:
    """Return the rules that `allow` names, or raise if one does not exist."""
    rules = [allow] if isinstance(allow, str) else list(allow)
    for rule in rules:
        if rule not in RULES:
            raise ValueError(f"allow: there is no rule {rule!r}. The rules are {', '.join(RULES)}.")
    return frozenset(rules)


def find_faults(topology: Topology, *, acyclic: bool = False) -> Iterator[Finding]:
    """Yield the findings of every level, with nested nodes named as "parent/child"."""
    for path, level in levels(topology):
        for finding in _faults_of_level(level, acyclic):
            if finding.rule not in level.allowed:
                yield _nested(finding, path) if path else finding


def levels(topology: Topology) -> list[tuple[str, Topology]]:
    """Return each nested topology once, with its path and what it inherits from those above."""
    seen = {id(topology)}
    found = [("", topology)]
    for path, level in found:
        for node, children in level.children.items():
            for child in children:
                if id(child) not in seen:
                    seen.add(id(child))
                    heir = replace(
                        child,
                        resumable=child.resumable or level.resumable,
                        allowed=child.allowed + level.allowed,
                    )
                    found.append((f"{path}{node}/", heir))
    return found


def _nested(finding: Finding, path: str) -> Finding:
    nodes = [path + node for node in finding.nodes]
    chain = [path + node for node in finding.chain]
    return replace(finding, nodes=nodes, chain=chain, message=f"In {path[:-1]}: {finding.message}")


def _faults_of_level(topology: Topology, acyclic: bool) -> Iterator[Finding]:
    yield from topology.findings
    live = live_nodes(topology)
    yield from never_started(topology, live)
    if topology.kind != "dependencies":
        lap = follow_lap(topology)
        yield from exclusive_joins(topology, lap.exclusions)
        yield from endless_loops(topology, live)
        if topology.kind == "graph":  # A Flow has no steps, and its or_() fires once.
            yield from (_double_run(topology, *fan_in) for fan_in in lap.uneven.items())
    if acyclic:
        yield from _cycles(topology)


def _double_run(topology: Topology, node: str, sources: list[str]) -> Finding:
    message = (
        f"{node} runs once after {sources[0]} and once after {sources[1]}, because these parallel "
        "branches finish at different steps."
    )
    fix = f"Wait for both with add_edge({sources!r}, {node!r})"
    if node not in topology.deferred:
        fix += f", or add {node} with defer=True if a branch may not run"
    return topology.finding("double-run", "warning", [node, *sources], message, f"{fix}.")


def _cycles(topology: Topology) -> Iterator[Finding]:
    for cycle in distinct_cycles(topology.successors(), _MOST_CYCLES):
        if topology.kind == "dependencies":  # Named as they were given: each needs the next.
            cycle[1:] = cycle[:0:-1]
        message = f"{ring(cycle)} is a cycle, and acyclic=True forbids any."
        fix = "Remove one of its links, or leave acyclic off to permit loops that have a way out."
        yield topology.finding("cycle", "error", cycle, message, fix, cycle)
