"""The guard inside the servers and tools that applications run in."""

import pytest

from tests.support import run_script


@pytest.mark.parametrize("patched", ["before the import", "after the import", "after a call"])
def test_gevent_may_patch_at_any_time(tmp_path, patched):
    pytest.importorskip("gevent")
    script = f"""
        import logging, time
        from gevent import monkey

        def patch(moment):
            if moment == {patched!r}:
                monkey.patch_all()

        patch("before the import")
        import deadlockguard as dg

        logging.getLogger("deadlockguard").addFilter(lambda r: r.exc_info and print(r.exc_info))
        slow = dg.agent_endpoint(lambda: time.sleep(0.8) or "ok")
        stuck = dg.agent_endpoint(lambda: time.sleep(99), timeout=0.1, fallback=lambda: "fallback")
        patch("after the import")
        dg.agent_endpoint(time.time)()
        patch("after a call")
        import gevent

        print([each.get() for each in [gevent.spawn(f) for f in (slow, stuck, slow)]])
        """
    assert run_script(tmp_path, script, timeout=30) == "['ok', 'fallback', 'ok']\n"


def test_a_decorated_function_is_still_guarded_in_the_process_that_it_is_sent_to(tmp_path):
    pytest.importorskip("cloudpickle")
    script = """
        import asyncio, subprocess, sys, threading
        import cloudpickle
        import deadlockguard as dg

        guard = dg.agent_endpoint(timeout=0.1, fallback=lambda: "fallback")

        def items():
            yield threading.Event().wait()

        async def aitems():
            yield await asyncio.Event().wait()

        async def awaits():
            await asyncio.Event().wait()

        sent = [guard(f) for f in (lambda: threading.Event().wait(), items, awaits, aitems)]
        receiver = '''if True:
            import asyncio, pickle, sys
            call, items, awaits, aitems = pickle.load(sys.stdin.buffer)
            async def main():
                return [await awaits(), *[item async for item in aitems()]]
            print(call(), *items(), *asyncio.run(main()))
        '''
        subprocess.run([sys.executable, "-c", receiver], input=cloudpickle.dumps(sent), check=True)
        """
    assert run_script(tmp_path, script) == "fallback fallback fallback fallback\n"


def test_a_write_stays_in_its_django_transaction_and_a_hang_there_is_still_stopped(tmp_path):
    pytest.importorskip("django")
    script = """
        import threading
        import django
        from django.conf import settings

        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": "db"}
        settings.configure(DATABASES={"default": database})
        django.setup()
        from django.db import connection, transaction
        import deadlockguard as dg

        @dg.agent_endpoint(timeout=0.5, fallback=lambda: "fallback")
        def charge():
            connection.cursor().execute("insert into charges values (1)")
            threading.Event().wait()

        connection.cursor().execute("create table charges (amount)")
        with transaction.atomic():
            print(charge())
            transaction.set_rollback(True)
        print(connection.cursor().execute("select count(*) from charges").fetchone())
        """
    assert run_script(tmp_path, script) == "fallback\n(0,)\n"


def test_streamlit_output_is_not_lost_under_a_deadline(tmp_path):
    pytest.importorskip("streamlit")
    script = """
        from streamlit.testing.v1 import AppTest

        def page():
            import threading
            import streamlit as st
            import deadlockguard as dg

            @dg.agent_endpoint(timeout=2, fallback=lambda: st.text("fallback"))
            def answer():
                st.text("thinking")
                threading.Event().wait()

            answer()

        print([text.value for text in AppTest.from_function(page).run(timeout=40).text])
        """
    assert run_script(tmp_path, script) == "['thinking', 'fallback']\n"
