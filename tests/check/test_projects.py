"""What `check` finds in a project by itself, and what it says that it passed over."""

import json
import re
from pathlib import Path

import pytest
import yaml

from tests.check.test_check import CYCLE, GRAPH, HEALTHY, findings

PROJECT = '[project.scripts]\nkickoff = "app.main:kickoff"\n[tool.crewai]\ntype = "flow"'
FLOW = """\
    from crewai.flow.flow import Flow, and_, listen, start

    class Stuck(Flow):
        @start()
        def go(self): ...

        @listen(and_("go", "b"))
        def a(self): ...

        @listen(and_("go", "a"))
        def b(self): ...
"""
HOOK = yaml.safe_load((Path(__file__).parents[2] / ".pre-commit-hooks.yaml").read_text())[0]


def rules(result):
    return [finding["rule"] for finding in json.loads(result.out)["findings"]]


@pytest.mark.parametrize(
    "files",
    [
        {"src/app/main.py": FLOW},
        {"app/main.py": FLOW, "app/__init__.py": ""},
        {"src/app/main.py": "from .flows import steps", "src/app/flows/steps.py": FLOW},
        {"src/app/main.py": "def kickoff():\n import app.flow", "src/app/flow.py": FLOW},
    ],
)
def test_a_flow_is_found_from_the_entry_point(check, files):
    result = check({"pyproject.toml": PROJECT, **files}, "--format", "json")
    assert (result.status, rules(result)) == (1, ["wait-cycle"])
    assert rules(check({}, "pyproject.toml", "--format", "json")) == ["wait-cycle"]


def test_two_projects_may_have_packages_of_one_name(check):
    files = {"one/src/app/main.py": FLOW.replace('"go", "b"', '"go"'), "two/src/app/main.py": FLOW}
    files |= {"one/pyproject.toml": PROJECT, "two/pyproject.toml": PROJECT}
    (finding,) = findings(check(files, "--format", "json"))
    assert finding.startswith("two/src/app/main.py:")


def test_a_crew_with_no_config_is_found_from_the_entry_point(check):
    code = """\
        from crewai import Agent, BaseLLM, Crew, Task

        class Silent(BaseLLM):
            def call(self, *args, **kwargs): ...

        who = Agent(role="w", goal="g", backstory="b", llm=Silent(model="silent"))
        lost = Task(name="lost", description="d", expected_output="e")
        write = Task(description="d", expected_output="e", agent=who, context=[lost])
        team = Crew(agents=[who], tasks=[write])
    """
    result = check({"pyproject.toml": PROJECT, "src/app/main.py": code}, "--format", "json")
    assert rules(result) == ["missing-context"]


def test_what_a_crew_class_sets_in_python_is_read_without_running_it(check):
    code = """\
        raise SystemExit
        @CrewBase
        class Team:
            @task
            def write(self):
                return Task(config=self.tasks_config["write"], context=[self.review()])
            @task
            def review(self): return Task(config=self.tasks_config["review"])
            @crew
            def crew(self): return Crew(tasks=self.tasks)
    """
    files = {"pyproject.toml": PROJECT, "app/main.py": code, "app/config/tasks.yaml": HEALTHY}
    result = check(files, "--format", "json")
    assert rules(result) == ["wait-cycle"] and json.loads(result.out)["not_checked"] == []


NEVER_IMPORTED = "raise SystemExit('imported')\nclass Steps(Flow):\n @start()\n def go(self): ..."


@pytest.mark.parametrize(
    ("files", "note"),
    [
        ({"script.py": NEVER_IMPORTED}, "script.py:2: the Flow Steps: no entry point"),
        ({"app/main.py": NEVER_IMPORTED}, "the Flow Steps: app.main:Steps failed to load"),
        ({"app/main.py": "def run():\n Crew().kickoff()"}, "app/main.py:2: the crew in run: only"),
        ({"g.py": "import langgraph\ng = StateGraph(dict)"}, "g.py:2: the graph g: no graph"),
        ({"g.py": "import langgraph\ng = StateGraph(dict).add_node(f).compile()"}, "name g.py:g."),
        ({"g.py": "import deepagents\ng = create_deep_agent()"}, "g.py:2: the graph g"),
        ({"app/main.py": "import crewai\nclass Steps(Flow)"}, "main.py:2: it cannot be parsed"),
        ({"langgraph.json": '{"graphs": {"j": "./j.ts:g"}}'}, "j: it is written in JavaScript"),
    ],
)
def test_what_was_not_checked_is_said_in_every_format(check, files, note):
    files = {"pyproject.toml": PROJECT, "config/tasks.yaml": HEALTHY, **files}
    for style in "text", "json", "github":
        result = check(files, "--strict", "--format", style)
        assert result.status == 0 and note in result.out
    assert check({}).out.endswith("0 errors, 0 warnings, 1 not checked.\n")


@pytest.mark.parametrize("name", ["script.py", "app/main.py"])
def test_a_project_of_which_nothing_could_be_checked_does_not_pass(check, name):
    result = check({"pyproject.toml": PROJECT, name: NEVER_IMPORTED})
    assert result.status == 2 and "the Flow Steps" in result.out


def test_a_graph_that_lacks_a_key_is_told_that_the_env_file_is_not_loaded(check):
    files = {"g.py": "raise ValueError('The api_key must be set.')"}
    files["langgraph.json"] = '{"graphs": {"g": "./g.py:g"}, "env": ".env"}'
    result = check(files)
    assert result.status == 2 and '"env" of langgraph.json is not loaded' in result.err


def test_tests_and_subgraphs_are_not_listed_as_passed_over(check):
    files = {
        "parts.py": GRAPH,
        "app.py": "from parts import healthy",
        "tests/flows.py": NEVER_IMPORTED,
    }
    files["langgraph.json"] = '{"graphs": {"g": "./app.py:healthy"}}'
    assert check(files).out == "Checked g: 0 errors, 0 warnings.\n"


@pytest.mark.parametrize(
    "code",
    [
        "def g(): return make(None)",
        "def g(anything): return make(anything['configurable'])",
        "def g(config=None): return make(config['configurable'])",
        "def g(rt: 'ServerRuntime[dict]'): return rt.execution_runtime or make(rt.store)",
        "def g(runtime: 'ServerRuntime', c): return make([runtime.user, c['configurable']])",
        "async def g(config): return make(config)",
        "@contextlib.contextmanager\ndef g(config): yield make(config)",
        "@contextlib.asynccontextmanager\nasync def g(rt: 'ServerRuntime'): yield make(rt.user)",
        "g = functools.partial(make, config=1)",
        "g = functools.cache(lambda: make(None))",
        "g = lambda c: make(c).builder",
        "class Maker:\n def __call__(self, config): return make(config)\ng = Maker()",
    ],
)
def test_each_factory_that_the_server_takes(check, code):
    files = {
        "parts.py": GRAPH,
        "app.py": f"import contextlib, functools\nfrom parts import *\n{code}",
    }
    files["langgraph.json"] = '{"graphs": {"g": "./app.py:g"}}'
    result = check(files, "--format", "json")
    assert (result.status, rules(result)) == (1, ["endless-loop"])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".github/workflows/flow.yml", "on: push\njobs: {t: {runs-on: ubuntu-latest}}"),
        ("api/flow.yaml", "methods: [GET, POST]"),
        ("config/cron_tasks.yaml", "- {name: backup, cron: '0 3 * * *'}"),
        ("config/tasks.yaml", "build: {context: ./docker, agent: linux}"),
        ("config/tasks.yaml", "kind: Task\n---\nkind: Task"),
        ("config/agents.yaml", "- host: a"),
        ("ship/crew.json", '[{"name": "Ann"}]'),
    ],
)
def test_another_tool_s_file_is_passed_over(check, name, text):
    assert re.search(HOOK["files"], name)
    result = check({name: text}, *HOOK["entry"].split()[2:], name)
    assert (result.status, result.err) == (0, "") and "not a CrewAI file" in result.out
    result = check({"mine/tasks.yaml": CYCLE})
    assert (result.status, result.err) == (1, "")


def test_the_hook_still_refuses_a_broken_file_of_ours(check):
    files = {"config/tasks.yaml": "a: {expected_output: ["}
    assert check(files, *HOOK["entry"].split()[2:], *files).status == 2


@pytest.mark.parametrize(
    ("block", "methods", "expected"),
    [
        ("{}", "{}", []),
        ("{system_prompt: Hi}", "{ship: {listen: order}}", []),
        ("{enabled: false}", "{ship: {listen: order}}", ["unreachable"]),
    ],
)
def test_a_conversational_flow_has_crewai_s_own_start(check, block, methods, expected):
    flow = f"conversational: {block}\nmethods: {methods}"
    assert rules(check({"flow.yaml": flow}, "--format", "json")) == expected


@pytest.mark.parametrize(
    "other",
    [
        "other = make(None)",
        "other = make(None).with_config(tags=[])",
        "from langgraph.func import entrypoint\n@entrypoint()\ndef other(x): ...",
    ],
)
def test_a_graph_is_not_checked_by_being_imported(check, other):
    built = "StateGraph(dict).add_node('c', work).add_edge(START, 'c').compile()"
    files = {
        "parts.py": GRAPH,
        "others.py": "from parts import *\nimport langgraph\n" + other.replace("make(None)", built),
        "app.py": "import others\nfrom parts import healthy",
        "langgraph.json": '{"graphs": {"g": "./app.py:healthy"}}',
    }
    result = check(files)
    assert "name others.py:other." in result.out and "1 not checked" in result.out
    assert "not checked" not in check({}, ".", "others.py:other").out


def test_a_subgraph_is_checked_with_its_parent(check):
    outer = "g = StateGraph(dict).add_node('in', healthy).add_edge(START, 'in').compile()"
    files = {"parts.py": GRAPH, "app.py": f"from parts import *\n{outer}"}
    files["langgraph.json"] = '{"graphs": {"g": "./app.py:g"}}'
    assert check(files).out == "Checked g: 0 errors, 0 warnings.\n"


def test_a_dependency_may_be_a_bare_package(check):
    files = {
        "libs/common/__init__.py": GRAPH,
        "app/g.py": "from common import healthy",
        "app/langgraph.json": json.dumps(
            {"dependencies": [".", "../libs/common"], "graphs": {"g": "./g.py:healthy"}}
        ),
    }
    assert check(files).status == 0


def test_a_served_graph_is_loaded_in_the_folder_of_its_config(check, tmp_path):
    files = {
        "backend/parts.py": GRAPH,
        "backend/prompt.txt": "Be brief.",
        "backend/g.py": "from parts import healthy\nopen('prompt.txt').close()",
        "backend/langgraph.json": '{"graphs": {"g": "./g.py:healthy"}}',
    }
    assert check(files).out == "Checked g: 0 errors, 0 warnings.\n"
    assert Path.cwd() == tmp_path


def test_a_factory_gets_the_sdk_s_own_runtime(check):
    pytest.importorskip("langgraph_sdk.runtime")
    factory = """\
        from langgraph_sdk.runtime import ServerRuntime
        from parts import healthy

        def g(runtime: ServerRuntime):
            assert type(runtime).__module__ == "langgraph_sdk.runtime"
            return healthy
    """
    files = {"parts.py": GRAPH, "app.py": factory}
    assert check(files, "app.py:g").status == 0
