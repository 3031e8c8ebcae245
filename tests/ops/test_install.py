"""`install` lasts as long as its process, so each of these tests has one of its own."""

import sys
from importlib.metadata import version
from importlib.util import find_spec

import pytest
from packaging.version import Version

import deadlockguard as dg
from tests.support import run_script

needs_langgraph = pytest.mark.skipif(not find_spec("langgraph"), reason="needs LangGraph")
needs_crewai = pytest.mark.skipif(not find_spec("crewai"), reason="needs CrewAI")

GRAPHS = """
    import threading
    from langgraph.graph import START, StateGraph

    def research(state):
        threading.Event().wait()

    def build():
        return StateGraph(dict).add_node(research).add_edge(START, "research").compile()
"""


def test_a_misspelt_keyword_names_the_valid_ones(project):
    with pytest.raises(TypeError, match=r"'stor'.*model_timeout.*store"):
        dg.install(stor="runs.db")


def test_it_imports_no_framework_starts_no_thread_and_makes_the_store(project):
    project.configure('store = "runs.db"')
    script = """
        import sys, threading
        import deadlockguard as dg
        dg.install(timeout=5)
        print({"langgraph", "crewai"} & set(sys.modules), threading.active_count())
    """
    assert run_script(project.path, script) == "set() 1\n"
    assert (project.path / "runs.db").exists()


def test_named_functions_may_be_async_and_may_live_in_the_script_itself(project):
    project.configure('on_incident = "script:page"')
    script = """
        import asyncio
        import deadlockguard as dg
        dg.install()
        print("started")

        async def page(incident):
            print("paged for", incident.kind)

        @dg.agent_endpoint(timeout=0.01, fallback=dg.SKIP)
        async def research():
            await asyncio.Event().wait()

        asyncio.run(research())
    """
    assert run_script(project.path, script) == "started\npaged for timeout\n"


@needs_langgraph
def test_graphs_are_guarded_whenever_they_were_built_and_the_nearest_setting_wins(project):
    project.write("graphs.py", GRAPHS)
    project.write("spares.py", "async def cached(state): return {'from': 'the file'}")
    project.configure("""
        timeout = 0.05
        per.research.fallback = "spares:cached"
        per.elsewhere.retries = 1
    """)
    script = """
        import asyncio
        from graphs import build
        import deadlockguard as dg

        def fallback(source):
            return {"research": dg.Policy(fallback=lambda: {"from": source})}

        early, own = build(), dg.guard(build(), per=fallback("its guard"))
        dg.install()
        print(early.invoke({}), asyncio.run(build().ainvoke({})))
        dg.install(per=fallback("a keyword"))
        print(early.invoke({}), own.invoke({}))
    """
    assert run_script(project.path, script).splitlines() == [
        "{'from': 'the file'} {'from': 'the file'}",
        "{'from': 'a keyword'} {'from': 'its guard'}",
    ]


@needs_langgraph
def test_the_adapter_may_be_what_imports_the_framework(project):
    project.write("graphs.py", GRAPHS)
    script = """
        import deadlockguard as dg
        dg.install(per={"research": dg.Policy(timeout=0.05, fallback=lambda: {"by": "fallback"})})
        from deadlockguard.langgraph import GuardedStateGraph
        from graphs import build
        print(build().invoke({}))
    """
    assert run_script(project.path, script) == "{'by': 'fallback'}\n"


@needs_langgraph
def test_run_guards_the_graphs_of_a_test_suite(project):
    project.write("graphs.py", GRAPHS)
    suite = """
        import importlib.machinery, sys
        import pytest
        from graphs import build

        def test_it_hangs():
            with pytest.raises(TimeoutError, match="research"):
                build().invoke({})
            assert "crewai" not in sys.modules
            loader = sys.modules["langgraph.graph"].__spec__.loader
            assert type(loader) is importlib.machinery.SourceFileLoader
    """
    project.write("test_graphs.py", suite)
    done = project.run("--timeout", "0.05", "--", sys.executable, "-m", "pytest", "-q")
    assert done.returncode == 0, done.stdout


@needs_crewai
def test_run_guards_a_flow(project):
    if Version(version("crewai")) < Version("1.15"):
        pytest.skip("Flows are guarded from CrewAI 1.15 on")
    script = """
        import sys, threading
        from crewai.flow.flow import Flow, start

        class Shop(Flow):
            @start()
            def research(self):
                threading.Event().wait()

        try:
            Shop().kickoff()
        except TimeoutError as error:
            print("stopped", error.incident.victim, "langgraph" in sys.modules)
    """
    assert "stopped research False" in project.run_app(script, "--timeout", "0.5")


def test_a_framework_that_cannot_be_guarded_is_named_and_the_program_goes_on(project):
    project.write("crewai/__init__.py", "__version__ = '0.1.0'")
    done = project.run(sys.executable, "-c", "import crewai; print('ran')")
    assert done.stdout == "ran\n" and done.stderr.count("crewai is NOT guarded") == 1
    assert "Traceback" not in done.stderr
