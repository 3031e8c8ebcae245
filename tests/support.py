"""Ways for a test to force an interleaving: a clock that it moves, and waits on conditions."""

import asyncio
import contextvars
import queue
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import Future

import pytest

import deadlockguard as dg
from deadlockguard._core import clock
from deadlockguard._core.runtime import runtime

PATIENCE = 20

since_3_11 = pytest.mark.skipif(sys.version_info < (3, 11), reason="It needs Python 3.11.")


class FakeClock:
    """Stands still until it is advanced. Use the `clock` fixture."""

    #: These are the ids of the activities whose coroutines have been seen to block.
    _blocking = frozenset()

    def __init__(self):
        self.time = time.monotonic()

    def advance(self, seconds):
        """Move on, and return once the watchdog has done what fell due."""
        self._let_coroutines_yield()
        self.time += seconds
        runtime.watchdog.do_round()

    def _let_coroutines_yield(self):
        """A jump in the middle of a step would look like a blocked event loop."""
        end = time.monotonic() + 0.5
        while running := _running_elsewhere() - self._blocking:
            if time.monotonic() > end:
                FakeClock._blocking |= running
            time.sleep(0.001)

    def run_until(self, condition, step=0.3, most=50):
        """Let time pass in steps, for what takes the watchdog several looks."""
        for _ in range(most):
            if condition():
                return
            self.advance(step)
            time.sleep(0.01)  # lets the threads that were woken run
        until(condition)

    def install(self, monkeypatch):
        monkeypatch.setattr(clock, "now", lambda: self.time)
        return self


def _running_elsewhere():
    others = [
        activity for activity in list(runtime.live) if activity.thread != threading.get_ident()
    ]
    return {activity.id for activity in others if activity.timer.resumed is not None}


class Unwakeable:
    """An event whose wait is inside C, so that a stopped call cannot be unwound from it."""

    def __init__(self):
        self._tokens, self._is_set = queue.SimpleQueue(), False

    def wait(self):
        self._tokens.put(self._tokens.get())
        return True

    def set(self):
        self._is_set = True
        self._tokens.put(None)

    def is_set(self):
        return self._is_set


def until(condition):
    """Wait for another thread to bring `condition` about, and return its value."""
    end = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < end, "the condition never held"
        time.sleep(0.001)
    return value


async def auntil(condition):
    end = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < end, "the condition never held"
        await asyncio.sleep(0.001)
    return value


def is_waiting(name, label=None):
    """Whether an activity called `name` is waiting, for `label` if that is given."""
    waits = [w for state in dg.snapshot() if state.name == name for w in state.waits_for]
    return label in waits if label else bool(waits)


def spawn(function, *args, **kwargs):
    """Call a function on a daemon thread, in this context. Returns its future."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    return future


def run_script(folder, text, timeout=50):
    """Run a program in a process of its own, which must exit by itself. Returns its output."""
    script = folder / "script.py"
    script.write_text(textwrap.dedent(text))
    done = subprocess.run(
        [sys.executable, script], cwd=folder, capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
