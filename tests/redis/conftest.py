import itertools
import os
import shutil

import pytest

pytest.importorskip("redis")

from deadlockguard.redis import _membership, configure
from tests.redis.servers import RedisServer
from tests.redis.workers import Cluster
from tests.support import until

_prefixes = (f"test{number}" for number in itertools.count())


@pytest.fixture(scope="session", autouse=True)
def _needs_redis_server():
    if shutil.which("redis-server") is None:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("redis-server is not installed (Debian: apt-get install redis-server)")


@pytest.fixture(scope="session")
def _common_server():
    with RedisServer() as server:
        yield server


def _cluster(server):
    cluster = Cluster(server, next(_prefixes))
    cluster.configure()
    yield cluster
    cluster.end()
    worker = _membership.current()
    try:
        until(lambda: not worker.waiting)
    finally:
        for lease in list(worker.leases.values()):
            lease.state.dismiss(lease)
        configure(None)


@pytest.fixture
def cluster(_common_server):
    """This process and any that it starts, under a prefix of their own."""
    yield from _cluster(_common_server)


@pytest.fixture
def fragile():
    """A cluster on a server that the test may stop."""
    with RedisServer() as server:
        yield from _cluster(server)
