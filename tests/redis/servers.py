"""A redis-server of one's own, on a Unix socket in a temporary folder."""

import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry


class RedisServer:
    def __init__(self, password=None, port=0):
        self.port = port
        self.folder = Path(tempfile.mkdtemp(prefix="dg-redis-"))  # a socket's path must be short
        self.socket, self.password = str(self.folder / "redis.sock"), password
        self.url = f"unix://{self.socket}" + (f"?password={password}" if password else "")
        self.client = redis.Redis(
            unix_socket_path=self.socket,
            password=password,
            decode_responses=True,
            retry=Retry(NoBackoff(), 1),
        )

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--unixsocket", self.socket]
        options += ["--save", "", "--dir", self.folder]
        options += ["--requirepass", self.password] if self.password else []
        self.process = subprocess.Popen(["redis-server", *options], stdout=subprocess.DEVNULL)
        end = time.monotonic() + 20
        while True:
            try:
                self.client.ping()
                return self
            except redis.ConnectionError:
                assert time.monotonic() < end, "redis-server did not start"
                time.sleep(0.01)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        """As after a crash: whatever was not saved is lost."""
        self.kill()
        self.start()

    __enter__ = start

    def __exit__(self, *exception):
        self.kill()
        shutil.rmtree(self.folder)
