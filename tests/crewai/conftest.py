import pytest
from crewai.events.event_listener import event_listener

import deadlockguard as dg
from tests.crewai.kit import Stuck


@pytest.fixture
def stuck():
    call = Stuck()
    yield call
    call.release()


@pytest.fixture
def all_unwound():
    """Return a check that this test has left no thread stuck, whatever earlier tests have left."""
    before = dg.stuck_threads()
    return lambda: dg.stuck_threads() <= before


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="session")
def no_wait_for_the_console():
    """CrewAI 1.6 holds a handler thread for 5 s at each task, which builds up a backlog."""
    if (condition := getattr(event_listener, "_crew_tree_lock", None)) is not None:
        condition.wait_for = lambda *args, **kwargs: True
