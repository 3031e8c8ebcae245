"""Other processes, each running one function of a test module."""

import multiprocessing
import os
import signal
import socket
from contextlib import suppress
from pathlib import Path

import deadlockguard as dg
from deadlockguard.redis import configure
from tests.support import PATIENCE, until

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["deadlockguard.redis", "pytest", __name__])


def lock(name):
    return dg.Lock(name, shared=True)


class Cluster:
    def __init__(self, server, prefix):
        self.server, self.prefix, self.lease = server, prefix, None
        self._workers = []

    def configure(self, lease=None):
        self.lease = lease
        configure(self.server.url, prefix=self.prefix, lease=lease)

    def start(self, function, *args):
        """Run `function(line, *args)`. `line` is its end of a pipe to the test."""
        settings = self.server.url, self.prefix, self.lease
        self._workers.append(Process(settings, function, args))
        return self._workers[-1]

    def keys(self, pattern):
        return self.server.client.keys(f"{self.prefix}:{pattern}")

    def queue(self, name):
        return self.server.client.zrange(f"{self.prefix}:queue:{name}", 0, -1)

    def await_queue(self, name, workers=1):
        until(lambda: len(self.queue(name)) >= workers)

    def end(self):
        for worker in self._workers:
            worker.kill()


class Line:
    def __init__(self, pipe):
        self._pipe = pipe

    def say(self, message=None):
        self._pipe.send(message)

    def hear(self):
        assert self._pipe.poll(PATIENCE), "the other process said nothing"
        return self._pipe.recv()

    def has_spoken(self):
        return self._pipe.poll()

    def meet(self):
        """In a worker: say that it has got this far, and wait to be let go on."""
        self.say("here")
        self.hear()


class Process(Line):
    """What its function returns or raises is the last thing that it says."""

    def __init__(self, settings, function, args):
        mine, its = _context.Pipe()
        super().__init__(mine)
        self._process = _context.Process(target=_main, args=(its, settings, function, args))
        self._process.start()
        self.name = f"{socket.gethostname()}:{self._process.pid}"

    def arrived(self):
        assert (said := self.hear()) == "here", said
        return self

    def pause(self):
        """Its threads run on until the signal is taken, which only Linux lets us wait for."""
        os.kill(self._process.pid, signal.SIGSTOP)
        threads = list(Path(f"/proc/{self._process.pid}/task").glob("*/stat"))
        until(lambda: all(map(_is_stopped, threads)))

    def resume(self):
        os.kill(self._process.pid, signal.SIGCONT)

    def join(self):
        self._process.join(PATIENCE)

    def kill(self):
        self._process.kill()
        self.join()


def _is_stopped(stat):
    with suppress(OSError):
        return stat.read_text().rpartition(")")[2].split()[0] == "T"
    return True


def _main(pipe, settings, function, args):
    url, prefix, lease = settings
    configure(url, prefix=prefix, lease=lease)
    line = Line(pipe)
    try:
        line.say(function(line, *args))
    except Exception as error:
        line.say(error)


def hold(line, name, permits=1, **policy):
    """Hold a shared lock until told to go on. Returns the token."""

    @dg.agent_endpoint(name="holder", **policy)
    def holder():
        with dg.Semaphore(name, permits, shared=True) as held:
            line.meet()
            return held.token

    return holder()


def take(line, name, priority=0):
    """Take a shared lock once. Returns the token."""

    @dg.agent_endpoint(name="taker", priority=priority)
    def taker():
        with lock(name) as held:
            return held.token

    return taker()
