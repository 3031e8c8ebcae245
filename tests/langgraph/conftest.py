import pytest

import deadlockguard as dg
from tests.langgraph.kit import WAYS


@pytest.fixture(params=["invoke", "ainvoke"])
def go(request):
    """Runs a graph, sync and async."""
    return WAYS[request.param]


@pytest.fixture(params=list(WAYS))
def any_way(request):
    return WAYS[request.param]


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
