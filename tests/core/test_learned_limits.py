"""The "auto" limits, on seeded durations."""

import math
import random

import pytest

from deadlockguard._core.durations import ENOUGH_CALLS, MAX_CALLS, MAX_NAMES, Durations, Sketch


def log_normal(median, sigma):
    return lambda rng: rng.lognormvariate(math.log(median), sigma)


def two_humps(fast, slow, share, sigma=0.3):
    return lambda rng: rng.lognormvariate(math.log(slow if rng.random() < share else fast), sigma)


def serve(durations, draw, calls, seed):
    """Make calls under the limit as it is learned, and return how many were stopped."""
    rng, stopped = random.Random(seed), 0
    for _ in range(calls):
        limit, seconds = durations.limit("tool", "t"), draw(rng)
        if seconds > limit:
            durations.stopped("tool", "t", limit)
            stopped += 1
        else:
            durations.add("tool", "t", seconds)
    return stopped


def taught(seconds, calls=100):
    durations = Durations()
    for _ in range(calls):
        durations.add("tool", "t", seconds)
    return durations


@pytest.mark.parametrize(
    "draw",
    [
        log_normal(2, 0.5),
        log_normal(2, 1),
        log_normal(0.2, 1.5),
        log_normal(60, 0.6),
        two_humps(2, 20, 0.1),
        two_humps(2, 30, 0.01),
        two_humps(0.05, 8, 0.02),
        two_humps(0.01, 40, 0.5),
    ],
)
def test_under_one_healthy_call_in_ten_thousand_is_stopped(draw):
    assert sum(serve(Durations(), draw, 20_000, seed) for seed in range(4)) < 8


@pytest.mark.parametrize("calls", [ENOUGH_CALLS, 300, 5000])
@pytest.mark.parametrize("draw", [log_normal(2, 0.2), log_normal(2, 0.5), two_humps(2, 8, 0.1)])
def test_a_hang_in_a_call_of_two_seconds_ends_within_a_minute(draw, calls):
    for seed in range(5):
        durations = Durations()
        serve(durations, draw, calls, seed)
        assert durations.limit("tool", "t") < 60


def test_the_limit_is_ten_minutes_until_enough_is_known_and_never_under_five_seconds():
    assert Durations().limit("tool", "t") == 600
    assert taught(0, ENOUGH_CALLS - 1).limit("tool", "t") == 600
    assert taught(0, ENOUGH_CALLS).limit("tool", "t") == 5
    assert taught(0).limit("node", "t") == 600


@pytest.mark.parametrize("usual", [0.01, 2])
def test_an_outage_neither_lowers_the_limit_nor_lifts_it_past_a_minute(usual):
    durations = taught(usual)
    before = durations.limit("tool", "t")
    assert serve(durations, lambda rng: math.inf, 500, 0) == 500
    assert before <= durations.limit("tool", "t") < 60


def test_a_name_that_has_become_slower_is_learned_again():
    assert serve(taught(0.01), log_normal(15, 0.1), 1000, 0) == 2


def test_old_durations_fade():
    durations = taught(500, 1)
    for _ in range(MAX_CALLS):
        durations.add("tool", "t", 0.01)
    assert durations.limit("tool", "t") == 5


def test_names_that_never_recur_do_not_push_out_one_that_does():
    durations = taught(0.01)
    for number in range(3 * MAX_NAMES):
        durations.add("tool", str(number), 1)
    assert durations.limit("tool", "t") == 5
    assert len(durations.take_unsaved()) <= MAX_NAMES


def test_a_wait_is_usual_only_if_several_healthy_calls_took_as_long():
    assert taught(45, 3).is_usual("tool", "t", 30)
    assert not taught(45, 3).is_usual("tool", "t", 90)
    assert not taught(45, 2).is_usual("tool", "t", 30)
    assert not Durations().is_usual("tool", "t", 30)


def test_percentiles_are_right_to_within_five_percent():
    rng, durations = random.Random(1), Durations()
    samples = sorted(rng.lognormvariate(0, 2) for _ in range(1000))
    for seconds in samples:
        durations.add("tool", "t", seconds)
    sketch = Sketch(durations.take_unsaved()["tool", "t"])
    for share in (0.5, 0.9, 0.99, 1):
        assert sketch.quantile(share) == pytest.approx(samples[round(share * 1000) - 1], rel=0.05)
    assert durations.take_unsaved() == {}
