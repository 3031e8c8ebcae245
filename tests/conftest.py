import gc
import os
import signal
import tempfile
import threading

import pytest

from deadlockguard._api import wiring
from deadlockguard._core.runtime import runtime
from deadlockguard.demo import OFFLINE
from tests.support import FakeClock

# Set before any framework is imported: tests send nothing anywhere.
os.environ.update(
    OFFLINE,
    CREWAI_DISABLE_TRACKING="true",
    CREWAI_STORAGE_DIR=tempfile.mkdtemp(prefix="deadlockguard-tests-"),
    OTEL_SDK_DISABLED="true",
)
for name in ("REDIS_URL", "DEADLOCKGUARD_REDIS_URL", "DEADLOCKGUARD_STORE"):
    os.environ.pop(name, None)
wiring.connect()
# A shell starts a background job with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """A collection that walks all the frameworks takes longer than some tests' timeouts."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def clock(monkeypatch):
    """Stops the guard's clock. `clock.advance(seconds)` moves it and runs the watchdog."""
    yield FakeClock().install(monkeypatch)
    monkeypatch.undo()
    runtime.watchdog.do_round()


@pytest.fixture
def never():
    """An event to block on. It is set only when the test is over, so that its threads end."""
    event = threading.Event()
    yield event
    event.set()
