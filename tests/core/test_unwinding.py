"""A stopped sync call is unwound, and nothing else is touched."""

import asyncio
import contextvars
import gc
import os
import queue
import signal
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
from deadlockguard._cpython.unwind import unwind
from deadlockguard.errors import Abandoned
from tests.support import Unwakeable, run_script, since_3_11, spawn, until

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


def batch():
    with ThreadPoolExecutor(2) as pool:
        context, wait = contextvars.copy_context, threading.Event().wait
        for job in [pool.submit(context().run, lambda: wait()) for _ in range(5)]:
            job.result()


def on_a_condition():
    with (condition := threading.Condition()):
        condition.wait_for(bool)


BLOCKED = {
    "a pool of its own": batch,
    "a condition": on_a_condition,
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


def test_clean_up_after_the_fence_is_not_interrupted_while_it_handles_an_error(clock):
    gate, go_on, cleaned = Unwakeable(), threading.Event(), []

    def blocked():
        try:
            gate.wait()
            dg.heartbeat()
        finally:
            try:
                raise ConnectionError
            except ConnectionError:
                cleaned.append(go_on.wait())

    call = Call(blocked)
    clock.advance(61)
    gate.set()
    until(lambda: go_on._cond._waiters)
    for _ in range(10):
        clock.advance(1)
    go_on.set()
    assert call.ended.wait(20) and cleaned == [True]


def test_a_call_that_answers_for_a_stopped_one_is_unwound_in_its_turn(clock):
    @dg.agent_endpoint(timeout=5, in_place=True)
    def hang():
        threading.Event().wait()

    def caller():
        try:
            hang()
        except dg.StallError:
            hang()

    call = spawn(caller)
    clock.run_until(call.done, step=1)
    assert isinstance(call.exception(), dg.StallError)


@pytest.mark.parametrize("is_in_a_guarded_call", [False, True])
def test_a_sync_call_that_blocks_a_coroutine_is_unwound(clock, never, is_in_a_guarded_call):
    @dg.agent_endpoint(timeout=5, fallback=lambda: "fallback")
    async def work():
        never.wait()

    def main():
        return asyncio.run(work())

    call = spawn(dg.agent_endpoint(main) if is_in_a_guarded_call else main)
    until(lambda: never._cond._waiters)
    clock.run_until(call.done, step=1)
    assert call.result() == "fallback"


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="It collects only between instructions.")
def test_nothing_is_collected_while_the_interpreters_list_of_threads_is_locked(clock, monkeypatch):
    may_collect, read = [], sys._current_exceptions
    monkeypatch.setattr(
        sys, "_current_exceptions", lambda: may_collect.append(gc.isenabled()) or read()
    )
    Call(threading.Event().wait).stop(clock)
    assert may_collect and not any(may_collect)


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


def test_a_thread_that_has_failed_out_of_the_call_that_was_seen_is_not_touched():
    ours, theirs = socket.socketpair()
    threads, moved_on, gate = [], threading.Event(), Unwakeable()

    def create_connection():
        ours.sendall(bytes(10**7))

    def work():
        threads.append(threading.get_ident())
        with pytest.raises(OSError):
            create_connection()
        moved_on.set()
        return gate.wait()

    with ours, theirs:
        healthy = spawn(work)
        theirs.recv(1)
        seen = stacks.frames_of(threads[0])
        theirs.close()
        moved_on.wait()
        unwind(threads[0], seen, Abandoned)
        gate.set()
        assert healthy.result(20) is True


def test_clean_up_runs_where_the_wake_makes_the_call_fail(clock, server):
    cleaned = []

    def clean_up():
        cleaned.append(connections[0].fileno())

    def send():
        connection = socket.create_connection(server.getsockname())
        try:
            connection.sendall(bytes(10**8))
        finally:
            clean_up()
            connection.close()

    call = Call(send)
    connections = server.accept()[:1]
    with connections[0] as theirs:
        theirs.recv(1)
        call.stop(clock)
    assert cleaned


def test_a_response_of_requests_is_closed_in_the_middle_of_its_stream(clock, server):
    session, lines = pytest.importorskip("requests").Session(), []
    session.trust_env = False
    url = f"http://127.0.0.1:{server.getsockname()[1]}"
    call = Call(lambda: lines.extend(session.get(url, stream=True).iter_lines()))
    with server.accept()[0] as theirs:
        theirs.recv(4096)
        theirs.sendall(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\na\n\r\n")
        until(lambda: lines)
        call.stop(clock)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux lists its processes in /proc.")
def test_a_shells_pipeline_is_ended_with_it(clock, tmp_path):
    os.mkfifo(started := tmp_path / "started")
    command = f"true | (echo > {started}; exec sleep 45)"
    call = Call(lambda: subprocess.run(command, shell=True, capture_output=True))
    started.read_text()
    call.stop(clock)


def test_a_uvloop_of_its_own_is_unwound(clock):
    uvloop = pytest.importorskip("uvloop")
    Call(lambda: uvloop.run(asyncio.sleep(100))).stop(clock)


def test_a_database_pool_loses_no_connection_to_a_stopped_waiter(clock):
    # The pool hands a free connection to the first of these that is still waiting.
    place, got = pytest.importorskip("psycopg_pool.pool").WaitingClient(), []
    call = Call(lambda: got.append(place.wait(100)))
    until(lambda: place._cond._waiters)
    for seconds in 61, 1, 1:
        clock.advance(seconds)
    assert call.future.result(20) == "fallback"
    is_taken = place.set("connection")
    assert call.ended.wait(20) and got == ["connection"] * is_taken


@pytest.mark.parametrize("is_guarded", [False, True])
def test_a_job_that_another_caller_waits_for_too_is_neither_unwound_nor_fenced(clock, is_guarded):
    pool, go_on, cache = ThreadPoolExecutor(1), threading.Event(), []

    def load():
        go_on.wait()
        dg.heartbeat()
        return "loaded"

    def first():
        function = dg.agent_endpoint(load) if is_guarded else load
        cache.append(pool.submit(contextvars.copy_context().run, function))
        cache[0].result()

    call = Call(first)
    healthy = spawn(until(lambda: cache)[0].result)
    until(lambda: len(cache[0]._condition._waiters) == 2 and go_on._cond._waiters)
    call.stop(clock)
    clock.advance(1)
    go_on.set()
    assert healthy.result(20) == "loaded"


@since_3_11
def test_a_task_group_that_meets_the_fence_gives_the_caller_its_fallback(clock):
    async def child():
        clock.advance(6)
        dg.heartbeat()

    async def main():
        async with asyncio.TaskGroup() as group:
            group.create_task(child())

    @dg.agent_endpoint(timeout=5, fallback=lambda: "fallback", in_place=True)
    def work():
        asyncio.run(main())

    assert work() == "fallback"


def test_unwinding_works_under_a_tracer_such_as_coverage(tmp_path):
    script = """
        import threading
        import deadlockguard as dg

        threading.settrace(lambda *event: None)
        wait = lambda: threading.Event().wait()
        print(dg.agent_endpoint(wait, timeout=0.05, fallback=lambda: "ok", in_place=True)())
    """
    assert run_script(tmp_path, script, timeout=20) == "ok\n"


def test_a_program_that_ends_straight_after_a_stop_lets_the_call_clean_up(tmp_path):
    script = """
        import threading, time
        import deadlockguard as dg

        @dg.agent_endpoint(timeout=0.2, fallback=dg.SKIP)
        def work():
            try:
                threading.Event().wait()
            finally:
                time.sleep(0.2)
                print("saved", flush=True)

        work()
    """
    assert run_script(tmp_path, script) == "saved\n"


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="It needs POSIX signals.")
def test_ctrl_c_is_not_lost_in_a_sleep_that_is_being_unwound(tmp_path):
    script = """
        import signal, threading, time
        import deadlockguard as dg
        from deadlockguard._core.runtime import runtime
        from deadlockguard._cpython import unwind

        def then_ctrl_c(thread, *rest, unwind=unwind.unwind):
            return unwind(thread, *rest) and not signal.pthread_kill(thread, signal.SIGINT)

        unwind.unwind = then_ctrl_c
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            dg.agent_endpoint(lambda: time.sleep(15), timeout=0.2, fallback=list, in_place=True)()
        except KeyboardInterrupt:
            print("interrupted", runtime.innermost)
    """
    assert run_script(tmp_path, script) == "interrupted {}\n"


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="It needs POSIX signals.")
def test_a_signal_that_comes_while_a_stopped_call_sleeps_is_not_lost(tmp_path):
    script = """
        import signal, threading, time
        import deadlockguard as dg
        from deadlockguard._core.runtime import runtime
        from deadlockguard._core.unwinding import Unwinding

        def send():
            targets = runtime.part(Unwinding)._targets
            while not any(target.is_unwound for target in list(targets.values())):
                time.sleep(0.01)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

        @dg.agent_endpoint(timeout=0.5, in_place=True, fallback=lambda: "fallback")
        def sleeper():
            time.sleep(40)

        def handler(number, frame):
            print(signal.Signals(number).name)

        signal.signal(signal.SIGHUP, handler), signal.signal(signal.SIGUSR1, handler)
        threading.Thread(target=send, daemon=True).start()
        print(sleeper())
        """
    assert run_script(tmp_path, script) == "SIGUSR1\nfallback\n"
