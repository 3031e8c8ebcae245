"""A stopped sync call is unwound, and nothing else is touched."""

import asyncio
import contextvars
import queue
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

import deadlockguard as dg
from deadlockguard._cpython import blocking, stacks
from tests.support import Unwakeable, spawn, until

SLEEPER = [sys.executable, "-c", "import time; time.sleep(100)"]


@pytest.fixture
def server():
    """Accepts connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(20)
        yield listener


class Call:
    """A call under a timeout, which holds a plain lock while it is blocked."""

    def __init__(self, blocked, **policy):
        self.lock, self.thread, self.ended = threading.Lock(), None, threading.Event()

        @dg.agent_endpoint(timeout=60, fallback=lambda: "fallback", **policy)
        def work():
            try:
                with self.lock:
                    self.thread = threading.get_ident()
                    blocked()
            finally:
                self.ended.set()

        self.future = spawn(work)
        until(lambda: self.thread)

    def is_blocked(self):
        return blocking.blocked_in(stacks.frames_of(self.thread))

    def stop(self, clock):
        clock.advance(61)
        clock.run_until(self.ended.is_set, step=0.05)
        assert self.future.result(20) == "fallback" and not self.lock.locked()


def poll():
    while True:
        time.sleep(0.02)


def own_child():
    child = subprocess.Popen(SLEEPER)
    child.wait()


BLOCKED = {
    "an event": lambda: threading.Event().wait(),
    "a queue": lambda: queue.Queue().get(),
    "a future": lambda: Future().result(),
    "a semaphore": lambda: threading.Semaphore(0).acquire(),
    "short sleeps": poll,
    "subprocess.run": lambda: subprocess.run(SLEEPER),
    "a subprocess's output": lambda: subprocess.run(SLEEPER, capture_output=True),
    "a child of its own": own_child,
    "an event loop of its own": lambda: asyncio.run(asyncio.sleep(100)),
}


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("what", BLOCKED)
def test_a_blocked_call_is_unwound_and_frees_its_locks(clock, what, in_place):
    Call(BLOCKED[what], in_place=in_place).stop(clock)


@pytest.mark.parametrize("client", ["urllib", "a socket of its own"])
def test_its_connection_is_closed(clock, server, client):
    def raw():
        with socket.create_connection(server.getsockname()) as connection:
            connection.recv(1)

    def http():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.open(f"http://127.0.0.1:{server.getsockname()[1]}")

    call = Call(http if client == "urllib" else raw)
    with server.accept()[0] as theirs:
        call.stop(clock)
        theirs.settimeout(20)
        while theirs.recv(4096):
            pass


def test_a_socket_that_others_share_is_left_open(clock):
    ours, theirs = socket.socketpair()

    def read():
        connection = ours
        connection.recv(1)

    with ours, theirs:
        call = Call(read)
        until(call.is_blocked)
        for seconds in 61, 1, 1:
            clock.advance(seconds)
        assert call.future.result(20) == "fallback" and not call.ended.is_set()
        theirs.send(b"12")
        assert call.ended.wait(20) and ours.recv(1) == b"2"


def test_a_process_that_others_share_is_left_running(clock):
    with subprocess.Popen(SLEEPER) as child:
        call = Call(lambda: child.wait())
        until(call.is_blocked)
        for seconds in 61, 1, 1:
            clock.advance(seconds)
        assert call.future.result(20) == "fallback" and not call.ended.wait(0.05)
        child.kill()


def test_the_other_readers_of_a_queue_lose_nothing(clock):
    items = queue.Queue()
    call = Call(items.get)
    until(lambda: len(items.not_empty._waiters) == 1)
    healthy = spawn(items.get)
    until(lambda: len(items.not_empty._waiters) == 2)
    call.stop(clock)
    items.put("item")
    assert healthy.result(20) == "item"


def test_clean_up_that_blocks_is_not_interrupted_again(clock):
    cleaning, go_on, cleaned = threading.Event(), threading.Event(), []

    def blocked():
        try:
            threading.Event().wait()
        finally:
            cleaning.set()
            cleaned.append(go_on.wait())

    call = Call(blocked)
    clock.advance(61)
    clock.run_until(cleaning.is_set, step=0.05)
    for _ in range(10):
        clock.advance(1)
    go_on.set()
    assert call.ended.wait(20) and cleaned == [True]


def test_a_pool_job_that_it_waits_for_is_unwound_but_not_anothers(clock):
    pool, shared, ended = ThreadPoolExecutor(2), threading.Event(), threading.Event()
    started, others = threading.Event(), pool.submit(shared.wait)

    def own():
        try:
            started.set()
            threading.Event().wait()
        finally:
            ended.set()

    first = Call(lambda: pool.submit(contextvars.copy_context().run, own).result())
    second = Call(others.result)
    until(lambda: started.is_set() and first.is_blocked() == second.is_blocked() == "a future")
    first.stop(clock), second.stop(clock)
    clock.run_until(ended.is_set, step=0.05)
    shared.set()
    assert others.result(20) is True


def test_a_call_that_blocks_only_after_its_stop_is_unwound_then(clock):
    gate = Unwakeable()
    call = Call(lambda: gate.wait() and threading.Event().wait())
    clock.advance(61)
    assert call.future.result(20) == "fallback"
    gate.set()
    clock.run_until(call.ended.is_set, step=0.05)


def test_calls_that_end_just_as_they_are_stopped_never_harm_the_next():
    @dg.agent_endpoint(timeout=0.002, fallback=lambda: "fallback", in_place=True)
    def racing(seconds):
        threading.Event().wait(seconds)
        return "done"

    for number in range(300):
        assert racing(0.001 + number % 30 * 0.0001) in ("done", "fallback")
        time.sleep(0)
