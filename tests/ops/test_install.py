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


FIRST_RUNS = """
    import os, sys, threading
    from concurrent.futures import ThreadPoolExecutor

    def loaded(*names):
        return [name for name in names if name in sys.modules]

    def first_runs(*runs):
        \"\"\"Make the first runs of the process all at once, and return how each one ended.\"\"\"
        assert not loaded("deadlockguard._api.wiring", "deadlockguard._core.activity")
        os.environ.pop("DEADLOCKGUARD_RUN")
        barrier = threading.Barrier(len(runs))
        with ThreadPoolExecutor(len(runs)) as pool:
            ends = [pool.submit(lambda run=run: (barrier.wait(), run())) for run in runs]
        return {type(end.exception()).__name__ for end in ends}
"""


@needs_langgraph
def test_run_loads_the_guard_at_the_first_run_of_a_graph_and_only_what_that_needs(project):
    project.write("graphs.py", GRAPHS)
    project.write("racing.py", FIRST_RUNS)
    script = """
        import asyncio
        from graphs import build
        from racing import first_runs, loaded

        unused = "networkx", "langgraph.prebuilt", "langchain_core.language_models.chat_models"
        before, app = loaded(*unused), build()
        invoke, ainvoke, stream = app.invoke, app.ainvoke, app.stream
        runs = [lambda: invoke({}), lambda: asyncio.run(ainvoke({})), lambda: list(stream({}))]
        print(first_runs(*runs, *runs), loaded(*unused) == before)
    """
    assert project.run_app(script, "--timeout", "0.05") == "{'StallError'} True"


@needs_langgraph
def test_a_model_and_a_tool_that_a_node_imports_are_guarded_in_that_same_run(project):
    script = """
        import threading
        from langgraph.graph import START, StateGraph

        def research(state):
            from langchain_core.tools import Tool

            print(Tool("hang", lambda _: threading.Event().wait(), "Hangs.").invoke("x"))

        def write(state):
            from langchain_core.language_models import FakeListChatModel

            for _ in range(2):
                print(FakeListChatModel(responses=["answer"]).invoke("Go.").content)

        for node in research, write:
            try:
                StateGraph(dict).add_node("n", node).add_edge(START, "n").compile().invoke({})
            except Exception as error:
                print(type(error).__name__)
    """
    printed = project.run_app(script, "--max-model-calls", "1", "--tool-timeout", "0.05")
    assert printed.startswith("hang was stopped") and printed.endswith("\nanswer\nBudgetError")


@needs_crewai
def test_run_loads_the_guard_at_the_first_kickoff_of_methods_that_were_taken_early(project):
    project.write("racing.py", FIRST_RUNS)
    script = """
        import asyncio, threading
        from crewai import Agent, BaseLLM, Crew, Task
        from racing import first_runs

        class Silent(BaseLLM):
            def call(self, *args, **kwargs):
                threading.Event().wait()

        def agent():
            return Agent(role="writer", goal="Write.", backstory="None.", llm=Silent(model="any"))

        def crew():
            task = Task(description="Write.", expected_output="Text.", agent=(writer := agent()))
            return Crew(agents=[writer], tasks=[task])

        later, each = crew().kickoff_async, crew().kickoff_for_each
        alone = agent().kickoff
        runs = lambda: asyncio.run(later()), lambda: each([{}]), lambda: alone("Go.")
        print(first_runs(crew().kickoff, *runs))
    """
    assert project.run_app(script, "--timeout", "0.2").endswith("{'StallError'}")


@needs_langgraph
def test_settings_that_fail_at_the_first_run_are_named_once_and_the_program_goes_on(project):
    script = """
        import sys
        from langgraph.graph import START, StateGraph

        sys.modules["deadlockguard._loops.semantic"] = None
        app = StateGraph(dict).add_node("a", lambda state: state).add_edge(START, "a").compile()
        print(app.invoke({"n": 1}), app.invoke({"n": 2}))
    """
    done = project.run("--semantic", "--", sys.executable, project.write("app.py", script))
    assert done.stdout == "{'n': 1} {'n': 2}\n" and done.stderr.count("NOT guarded") == 1


@needs_langgraph
@pytest.mark.parametrize("module", ["_api.control", "langgraph._prepared"])
def test_a_fork_in_the_middle_of_the_first_load_waits_for_it(project, module):
    script = f"""
        import os, signal, sys, threading, warnings
        from langgraph.graph import START, StateGraph

        warnings.simplefilter("ignore")
        app = StateGraph(dict).add_node("a", lambda state: state).add_edge(START, "a").compile()
        loading, forked = threading.Event(), threading.Event()

        def pause(event, arguments):
            if event == "import" and arguments[0] == "deadlockguard.{module}":
                loading.set()
                forked.wait(0.3)

        sys.addaudithook(pause)
        threading.Thread(target=app.invoke, args=[{{}}]).start()
        loading.wait()
        if not os.fork():
            os._exit("deadlockguard.{module}" not in sys.modules)
        forked.set()
        print(os.wait()[1])
    """
    assert project.run_app(script) == "0"
