import time

import pytest

import deadlockguard as dg
from tests.langgraph.kit import HAS_ASYNC_CONFIG, WAYS


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Skip a test that needs what LangGraph itself refuses to do on Python 3.10."""
    try:
        return (yield)
    except RuntimeError as error:
        if not HAS_ASYNC_CONFIG and "Called get_config outside" in str(error):
            pytest.skip("LangGraph cannot give async code its config before Python 3.11.")
        raise


@pytest.fixture(params=["invoke", "ainvoke"])
def go(request):
    """Runs a graph, sync and async."""
    return WAYS[request.param]


@pytest.fixture
def with_config(go):
    """Skips the async run where LangGraph cannot give a node's code its config."""
    if go is WAYS["ainvoke"] and not HAS_ASYNC_CONFIG:
        pytest.skip("needs Python 3.11")


@pytest.fixture(params=list(WAYS))
def any_way(request):
    return WAYS[request.param]


@pytest.fixture
def later(monkeypatch):
    """Moves the time of day on."""

    def move(seconds):
        now = time.time
        monkeypatch.setattr(time, "time", lambda: now() + seconds)

    return move


@pytest.fixture
def run():
    with dg.run() as run:
        yield run


@pytest.fixture
def flaky(clock, never):
    """Makes a node that hangs past a deadline of a minute in its first calls, and counts them."""

    def make(times=1, then=None):
        def node(state):
            node.calls += 1
            if node.calls <= times:
                clock.advance(61)
                never.wait()
            return then(state) if then else {"log": ["real"]}

        node.calls = 0
        return node

    return make
