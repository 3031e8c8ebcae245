"""Draws topologies as one Mermaid flowchart, with the faults marked."""

from collections.abc import Iterator
from itertools import count

from deadlockguard._model.findings import Report
from deadlockguard._model.text import printable
from deadlockguard._model.topology import START, Topology
from deadlockguard._static.rules import levels

_STYLES = {
    "error": "fill:#fde2e1,stroke:#c62828,stroke-width:3px,color:#000",
    "warning": "fill:#fff4d6,stroke:#b26a00,stroke-width:2px,color:#000",
}


def draw(checked: list[tuple[str, Topology, Report]]) -> str:
    lines = ["flowchart TD"]
    numbers = count()
    for name, topology, report in checked:
        marks = {n: f.level for f in report.warnings + report.errors for n in f.nodes}
        for path, level in levels(topology):
            title = f"{name}/{path[:-1]}" if path else name
            lines.append(f"  subgraph g{next(numbers)}[{_label(title)}]")
            ids = {node: f"n{next(numbers)}" for node in (START, *level.nodes)}
            for node, key in ids.items():
                text = _label("start" if node == START else node)
                shape = f"([{text}])" if node == START or node in level.signals else f"[{text}]"
                mark = f":::{marks[path + node]}" if path + node in marks else ""
                if node != START or level.kind != "dependencies":
                    lines.append(f"    {key}{shape}{mark}")
            lines += (f"    {ids[a]} {arrow} {ids[b]}" for a, arrow, b in _links(level))
            lines.append("  end")
    lines += (f"  classDef {level} {style}" for level, style in _STYLES.items())
    return "\n".join(lines) + "\n"


def _links(topology: Topology) -> Iterator[tuple[str, str, str]]:
    if topology.kind == "dependencies":
        yield from ((j.target, "-->|needs|", s) for j in topology.joins for s in j.sources)
        return
    for node, targets in topology.edges.items():
        yield from ((node, "-->", target) for target in targets)
    for node in topology.routes:
        yield from ((node, "-.->", target) for target in dict.fromkeys(topology.routed_to(node)))
    yield from ((s, "==>|join|", join.target) for join in topology.joins for s in join.sources)
    yield from ((node, "-.->|fails|", handler) for node, handler in topology.handlers.items())


def _label(name: str) -> str:
    """Spell out whatever Mermaid could take for markup."""
    spelled = (c if c.isalnum() or c in " _-./'" else f"#{ord(c)};" for c in printable(name))
    return f'"{"".join(spelled) or " "}"'
