import socket
import traceback

import pytest

import deadlockguard as dg
from deadlockguard._cli import main
from deadlockguard.redis import _membership, _settings, configure
from tests.redis.servers import RedisServer
from tests.redis.workers import hold, lock, take
from tests.support import run_script


@pytest.fixture(autouse=True)
def _unconfigured(monkeypatch):
    yield
    monkeypatch.undo()
    configure(None)


def test_without_a_url_a_shared_lock_is_an_error(capsys):
    for make in (lambda: lock("db"), lambda: dg.Semaphore("api", 2, shared=True)):
        with pytest.raises(dg.GuardError, match="set DEADLOCKGUARD_REDIS_URL"):
            make()
    assert main(["watch"]) == 2 and "DEADLOCKGUARD_REDIS_URL" in capsys.readouterr().err


def test_without_the_package_the_error_names_the_extra_and_guarding_goes_on(tmp_path):
    script = """
        import logging, os, queue, sys
        from logging.handlers import QueueHandler
        sys.modules["redis"] = None
        os.environ["DEADLOCKGUARD_REDIS_URL"] = f"unix://{os.getcwd()}/none.sock"
        import deadlockguard as dg

        logging.getLogger("deadlockguard").addHandler(QueueHandler(logged := queue.Queue()))
        print(dg.agent_endpoint(lambda: "guarded")(), logged.get(timeout=20).message)
        try:
            dg.Lock("db", shared=True)
        except dg.GuardError as error:
            print(error)
    """
    logged, raised = run_script(tmp_path, script).splitlines()
    assert logged.startswith("guarded Nothing is published") and "deadlockguard[redis]" in raised


def test_the_environment_names_the_server_the_prefix_and_the_lease(monkeypatch):
    with RedisServer() as server:
        monkeypatch.setenv("DEADLOCKGUARD_REDIS_URL", f"{server.url}?db=3&decode_responses=0")
        monkeypatch.setenv("DEADLOCKGUARD_REDIS_PREFIX", "shop")
        monkeypatch.setenv("DEADLOCKGUARD_REDIS_LEASE", "40")
        with lock("db"):
            server.client.select(3)
            assert 15_000 < server.client.pttl("shop:lock:db") <= 40_000


def test_a_server_on_a_port_with_a_password():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    with RedisServer(password="a/b@c", port=port):
        configure(f"redis://:a%2Fb%40c@127.0.0.1:{port}/1?protocol=3&max_connections=2")
        assert take(None, "db") < take(None, "db")


def test_prefixes_keep_locks_apart(cluster):
    cluster.start(hold, "db").arrived()
    configure(cluster.server.url, prefix=cluster.prefix + "-other")
    assert take(None, "db")


def test_settings_cannot_change_under_a_held_lock(cluster):
    with lock("db"), pytest.raises(dg.GuardError, match="while a shared lock is held"):
        cluster.configure(lease=5)


@pytest.mark.parametrize("bad", [{"lease": 0}, {"lease": "5"}, {"lease": 1e9}, {"prefix": ""}])
def test_bad_settings_are_named(bad, tmp_path):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(bad))}="):
        configure(f"unix://{tmp_path}/none.sock", **bad)


@pytest.mark.parametrize(
    "url",
    [
        "cache:6379,password=s3cret",
        "redis://cache,password=s3cret",
        "unix:///run/redis.sock&password=s3cret",
        "redis://:s3cret",
        "redis://:s3cret/x@cache",
        "redis://s3cret/x@cache",
        "redis://:s3cret#x@cache",
        "redis://me:1?s3cret@cache",
        "redis://:s3cret@[cache",
    ],
)
def test_a_malformed_url_is_refused_without_being_quoted(url):
    with pytest.raises(dg.GuardError, match="URL is not valid") as raised:
        _settings.read(url)
    assert "s3cret" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("url", "address"),
    [
        ("redis://me:p%2Fw@cache:7000/2", "cache:7000"),
        ("rediss://:p@w@cache?ssl_cert_reqs=none", "cache:6379"),
        ("redis://cache?password=p@w", "cache:6379"),
        ("unix://me:pw@/run/a@b.sock?db=1", "/run/a@b.sock"),
    ],
)
def test_an_address_is_shown_without_its_password(url, address):
    assert _settings.read(url).address == address


def test_no_password_is_ever_printed(capsys, caplog):
    with RedisServer(password="s3cret-right") as server:
        configure(server.url)
        assert take(None, "db") and main(["watch", server.url, "--once"]) == 0
        wrong = server.url.replace("right", "wrong")
        configure(wrong)
        with pytest.raises(dg.StallError, match="invalid username-password pair") as raised:
            take(None, "db")
        assert main(["watch", wrong]) == 2
    shown = capsys.readouterr(), caplog.text, raised.value.incident.to_dict()
    assert "s3cret" not in repr((shown, _membership.current().settings))


def test_a_first_shared_lock_may_be_made_while_publishing_starts(cluster, tmp_path):
    script = f"""
        import os, sys, time, deadlockguard as dg

        first_call = dg.agent_endpoint(lambda: time.sleep(0.3))  # time for the other thread

        def call_in_mid_import(event, args):
            if event == "import" and args[0] == "deadlockguard.redis._leases":
                first_call()

        os.environ["DEADLOCKGUARD_REDIS_URL"] = {cluster.server.url!r}
        os.environ["DEADLOCKGUARD_REDIS_PREFIX"] = {cluster.prefix!r}
        sys.addaudithook(call_in_mid_import)
        with dg.Lock("db", shared=True) as held:
            print(held.token > 0)
    """
    assert run_script(tmp_path, script) == "True\n"


@pytest.mark.parametrize("guarding", ["dg.agent_endpoint(print)", "dg.guard, Settings()"])
def test_the_client_is_imported_when_code_is_guarded_and_not_on_its_time(tmp_path, guarding):
    script = f"""
        import os, sys, threading
        os.environ["DEADLOCKGUARD_REDIS_URL"] = f"unix://{{os.getcwd()}}/none.sock"
        import deadlockguard as dg
        from deadlockguard._core.settings import Settings

        {guarding}
        print("redis" in sys.modules, threading.active_count())
    """
    assert run_script(tmp_path, script) == "True 1\n"
