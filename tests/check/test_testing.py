import asyncio

import pytest

import deadlockguard as dg
from deadlockguard.testing import assert_no_incidents, assert_valid


def test_assert_valid():
    pytest.importorskip("langgraph")
    from tests.static.graphs import build

    with pytest.raises(AssertionError, match="a → b → a"):
        assert_valid(build("S>a a>b b>a"))
    assert_valid(build("S>a a>b b>a"), allow=["endless-loop"])
    assert_valid(build("S>a idle>E"))
    with pytest.raises(AssertionError, match="Nothing starts idle"):
        assert_valid(build("S>a idle>E"), strict=True)


@dg.agent_endpoint(timeout=0.01, fallback=lambda: "partial")
async def stuck():
    await asyncio.Event().wait()


def test_an_incident_fails_even_though_its_fallback_ran():
    with pytest.raises(AssertionError, match="stuck"), assert_no_incidents():
        assert asyncio.run(stuck()) == "partial"


def test_healthy_runs_and_allowed_kinds_pass():
    with assert_no_incidents() as run:
        assert dg.agent_endpoint(lambda: 1)() == 1
    assert run.incidents == []
    with assert_no_incidents(allow="timeout") as run:
        asyncio.run(stuck())
    assert [incident.kind for incident in run.incidents] == ["timeout"]


def test_other_errors_pass_through():
    with pytest.raises(KeyError), assert_no_incidents():
        raise KeyError
    with pytest.raises(ValueError, match="deadlock, timeout"), assert_no_incidents(allow=["hang"]):
        pass
