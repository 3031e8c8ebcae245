"""On random small graphs, no choice of routes in LangGraph itself may contradict an error."""

import random
import runpy
from collections import Counter

import pytest
from langgraph.errors import GraphRecursionError
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send

from deadlockguard._api.validation import validate
from deadlockguard.langgraph._topology import read_graph
from tests.static.graphs import State

GRAPHS = 250
RUNS = 5
STEPS = 25


def random_choice(rng, names):
    kind = rng.choices(["one", "end", "two", "none", "send"], [12, 2, 1, 0.5, 1])[0]
    a, b = rng.choice(names), rng.choice(names)
    texts = {"one": repr(a), "end": "END", "two": repr([a, b]), "none": "[]"}
    return texts.get(kind, f"[Send({a!r}, {{}}), Send({b!r}, {{}})]")


def random_function(rng, name, names, wrap, first_line="pass"):
    """Most functions show their choices. The rest can make any, and hide it."""
    choices = [wrap.format(random_choice(rng, names)) for _ in range(rng.choice([1, 2, 2, 2, 3]))]
    lines = [f"def {name}(state):", f"    {first_line}"]
    if rng.random() < 0.1:
        return [*lines, f"    return dice.choice([{', '.join(choices)}])"]
    for choice in choices[:-1]:
        lines += ["    if dice.random() < 0.5:", f"        return {choice}"]
    return [*lines, f"    return {choices[-1]}"]


def random_graph(seed, folder, scope):
    rng = random.Random(seed)
    names = list("abcdefg"[: rng.randint(3, 7)])
    lines, edges, routed = [], [], []
    for index, name in enumerate([START, *names]):
        # Mostly forwards, or nearly every graph would be one endless loop.
        targets = names[index:] if names[index:] and rng.random() < 0.8 else names
        kind = rng.choices(
            ["edge", "fork", "router", "both", "command", "last"], [5, 1, 5, 1, 1, 4]
        )[0]
        if name == START and kind in ("command", "last"):
            kind = "router"
        edges += [
            (name, rng.choice(targets))
            for _ in range({"edge": 1, "both": 1, "fork": 2}.get(kind, 0))
        ]
        if kind in ("router", "both"):
            routed.append(name)
            lines += random_function(rng, f"route_{name}", targets, "{}")
        if kind == "command":
            lines += random_function(rng, name, targets, "Command(goto={})", f"ran({name!r})")
        else:
            lines += [f"def {name}(state):", f"    ran({name!r})"]
    path = folder / f"graph{seed}.py"
    path.write_text("\n".join(lines))
    code = runpy.run_path(str(path), {"END": END, "Send": Send, "Command": Command, **scope})
    builder = StateGraph(State)
    for name in names:
        builder.add_node(name, code[name], defer=rng.random() < 0.1)
    for edge in edges:
        builder.add_edge(*edge)
    for _ in range(rng.choice([0, 1, 1, 2])):
        builder.add_edge(rng.sample(names, 2), rng.choice(names))
    for name in routed:
        declared = [*names, END] if rng.random() < 0.1 else None
        builder.add_conditional_edges(name, code[f"route_{name}"], declared)
    return builder


def ends(graph, ran):
    try:
        steps = graph.stream({}, {"recursion_limit": STEPS, "max_concurrency": 1})
        return all(len(ran) < 4 * STEPS for _ in steps)  # Sends may double at every lap.
    except GraphRecursionError:
        return False


def check_graph(seed, folder):
    ran = []
    builder = random_graph(seed, folder, {"dice": random.Random(seed), "ran": ran.append})
    graph = builder.compile()
    errors = validate(graph).errors
    possible = read_graph(graph).may_run_after([START])
    for _ in range(RUNS if errors else 0):
        ran.clear()
        ended = ends(graph, ran)
        assert possible.issuperset(ran), seed
        for error in errors:
            if error.rule == "endless-loop":
                assert not (ended and set(error.nodes) & set(ran)), (seed, error, ran)
            elif error.rule == "wait-cycle":
                assert not set(error.nodes) & set(ran), (seed, error, ran)
            else:
                assert error.rule == "dead-join"
                assert error.nodes[0] not in ran, (seed, error, ran)
    return [error.rule for error in errors]


@pytest.mark.timeout(180)
def test_no_run_contradicts_an_error(tmp_path):
    rules = Counter(rule for seed in range(GRAPHS) for rule in check_graph(seed, tmp_path))
    assert all(rules[rule] >= 10 for rule in ("endless-loop", "wait-cycle", "dead-join")), rules
