"""Each file here needs a framework, and an environment may have only one of them."""

from importlib.util import find_spec

_NEEDS = {
    "test_against_flows.py": "crewai",
    "test_crews_and_flows.py": "crewai",
    "test_against_langgraph.py": "langgraph",
    "test_graph_rules.py": "langgraph",
    "test_reading_code.py": "langgraph",
    "test_validate.py": "langgraph",
}
collect_ignore = [file for file, framework in _NEEDS.items() if not find_spec(framework)]
