import pytest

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
