"""Validates public LangGraph graphs: python benchmarks/graphs.py DATA

DATA holds graphs.jsonl and build_graph.py. No healthy graph may get an error, at most 2% a
warning, and every defect that shows in the topology must be found.
"""

import json
import runpy
import sys
from pathlib import Path

from langgraph.graph import StateGraph

from deadlockguard._api.validation import validate

# Other labels are faults in a router's code, which the data does not hold.
RULE_OF_LABEL = {"uneven_fan_in": "double-run", "loop_no_exit": "endless-loop"}


def main(data: Path) -> int:
    build = runpy.run_path(str(data / "build_graph.py"))["build"]
    graphs = [json.loads(line) for line in (data / "graphs.jsonl").read_text().splitlines()]
    healthy = rejected = warned = visible = found = 0
    for graph in graphs:
        report = validate(build(graph, StateGraph).compile())
        rules = {finding.rule for finding in report.findings}
        if graph["label"] == "healthy":
            healthy += 1
            rejected += not report.passed
            warned += bool(report.warnings)
        elif graph["label"] in RULE_OF_LABEL:
            visible += 1
            found += RULE_OF_LABEL[graph["label"]] in rules
        if rules or graph["label"] != "healthy":
            print(f"{graph['label']}: {graph['source']} #{graph['index']}: {sorted(rules)}")
    print(f"healthy: {healthy}, with an error: {rejected}, with a warning: {warned}")
    print(f"defects that show in the topology: {visible}, found: {found}")
    return int(rejected > 0 or warned > 0.02 * healthy or found < visible)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
