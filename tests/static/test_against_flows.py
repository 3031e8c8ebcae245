"""On random small Flows, no choice of labels in CrewAI itself may contradict an error."""

import random
from collections import Counter

import pytest
from crewai.flow import Flow, and_, listen, or_, router, start

from deadlockguard._api.validation import validate
from tests.static.flows import flow_of, step

FLOWS = 250
RUNS = 3
LAPS = 8


class Record(list):
    """It ends a Flow that goes round, which early releases of CrewAI would not."""

    def append(self, name):
        super().append(name)
        # Validation would see a `raise` statement here, and take it for a way out of the loop.
        return 1 / max(LAPS - self.count(name), 0)


def deciding(name, first, second, ran, dice):
    def method(self):
        ran.append(name)
        return first if dice.random() < 0.5 else second

    method.__name__ = name
    return method


def random_condition(rng, events):
    shape = rng.choices([None, or_, and_], [3, 2, 1.5])[0]
    if shape is None:
        return rng.choice(events)
    return shape(rng.choice(events), random_condition(rng, events))


def random_flow(seed, ran):
    rng, dice = random.Random(seed), random.Random(seed)
    names, labels = list("abcde"[: rng.randint(2, 5)]), ["x", "y", "z"]
    methods = {"s": start(rng.choice([None, None, "x"]))(step("s", ran=ran))}
    sent = []
    for index, name in enumerate(names):
        # Mostly what has gone before, or nearly nothing would ever run.
        events = ["s", *names[:index], *sent] * 4 + [n for n in names if n != name] + labels
        condition = random_condition(rng, [event for event in events if event != name])
        if rng.random() < 0.45:
            picks = rng.choices([*labels, *labels, rng.choice(names)], k=2)
            sent += picks
            methods[name] = router(condition)(deciding(name, *picks, ran, dice))
        else:
            methods[name] = listen(condition)(step(name, ran=ran))
    return flow_of(**methods)


def check_flow(seed):
    ran = Record()
    cls = random_flow(seed, ran)
    errors = validate(cls).errors
    for _ in range(RUNS if errors else 0):
        ran.clear()
        try:
            cls(suppress_flow_events=True).kickoff()
            ended = max(Counter(ran).values()) < LAPS
        except ZeroDivisionError:
            ended = False
        for error in errors:
            if error.rule == "endless-loop":
                assert not (ended and set(error.nodes) & set(ran)), (seed, error, ran)
            else:
                assert error.nodes[0] not in ran, (seed, error, ran)
    return [error.rule for error in errors]


@pytest.mark.timeout(180)
def test_no_run_contradicts_an_error():
    rules = Counter(rule for seed in range(FLOWS) for rule in check_flow(seed))
    assert rules["wait-cycle"] >= 5 and rules["dead-join"] >= 5, rules
    assert rules["endless-loop"] >= 5 or not hasattr(Flow, "flow_definition"), rules
