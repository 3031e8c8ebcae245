"""`deadlockguard check`, on projects written into a scratch folder."""

import json
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import yaml

CYCLE = """\
    write:
      description: Write it.
      expected_output: Text
      context: [review]
    review:
      description: Review it.
      expected_output: Text
      context:
        - write
    publish:
      description: Publish it.
      context: [review]
"""
HEALTHY = CYCLE.replace("[review]", "[]", 1)
GRAPH = """\
    from typing import TypedDict
    from langgraph.graph import START, StateGraph

    print("noise")

    def work(state):
        return {}

    builder = StateGraph(TypedDict("State", {"n": int}))
    builder.add_node("a", work).add_node("b", work).add_edge(START, "a").add_edge("a", "b")
    healthy = builder.compile()

    def make(config):
        endless = StateGraph(builder.state_schema).add_node("a", work)
        return endless.add_edge(START, "a").add_edge("a", "a").compile()
"""


def findings(result):
    return [
        f"{f['file']}:{f['line']} {f['level']} {f['rule']}: {' '.join(f['nodes'])}"
        for f in json.loads(result.out)["findings"]
    ]


def test_it_finds_the_project_and_shows_rule_place_chain_and_fix(check):
    result = check(
        {
            "src/app/config/tasks.yaml": CYCLE,
            ".venv/lib/config/tasks.yaml": "{% expected_output",
            "ansible/tasks.yml": "- name: install",
        }
    )
    assert (result.status, result.err) == (1, "")
    first, fix, summary = result.out.splitlines()
    assert first.startswith(
        "src/app/config/tasks.yaml:4: error [wait-cycle] write → review → write"
    )
    assert fix.startswith("  Fix: ") and summary.endswith("1 error, 0 warnings.")


def test_config_files_need_no_framework(tmp_path):
    (tmp_path / "tasks.yaml").write_text(CYCLE)
    code = (
        "import sys; from deadlockguard._cli import main; assert main(['check']) == 1;"
        "assert not {'crewai', 'langgraph'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True)


def test_what_python_may_override_is_a_warning(check):
    files = {
        "tasks.yaml": "a: {context: [b, other], agent: nobody}\nb: {description: x}",
        "agents.yaml": "writer: {role: w}",
    }
    assert findings(check(files, "--format", "json")) == [
        "tasks.yaml:1 warning missing-context: a b",
        "tasks.yaml:1 warning missing-context: a other",
        "tasks.yaml:1 warning unknown-target: a",
    ]
    assert check(files).status == 0
    assert check(files, "--strict").status == 1
    allow = ["--allow", "missing-context", "--allow", "unknown-target"]
    assert check(files, "--strict", *allow).status == 0


def test_names_and_order_come_from_the_crew_class_without_running_it(check):
    method = "    @task\n    def {0}_task(self): return Task(config=self.tasks_config['{0}'])\n"
    header = "raise SystemExit\n@CrewBase\nclass Team:\n    @agent\n    def coded(self): ...\n"
    files = {
        "config/tasks.yaml": "a: {agent: coded}\nb: {context: [a_task]}",
        "config/agents.yaml": "writer: {role: w}",
        "crew.py": header + method.format("a") + method.format("b"),
    }
    assert check(files, "--strict").status == 0
    files["crew.py"] = header + method.format("b") + method.format("a")
    assert findings(check(files, "--format", "json")) == [
        "config/tasks.yaml:2 warning missing-context: b a"
    ]


def test_prompts_in_config_files_are_linted(check):
    agents = """\
        reviewer:
          backstory: Do not start until the researcher has sent you the sources.
        researcher:
          backstory: You are thorough.
    """
    tasks = (
        "a: {agent: researcher, description: Wait for the reviewer's approval before you start.}"
    )
    (finding,) = findings(check({"agents.yaml": agents, "tasks.yaml": tasks}, "--format", "json"))
    assert finding.startswith("agents.yaml:") and "warning prompt-wait-cycle" in finding


JSON_CREW = """\
    { // "tasks": { in a comment
      "agents": ["w"], /* two
      lines */ "tasks": [
        {"name": "a", "description": "see http://x/*{,]", "context": ["b"]},
        {"name": "b", "context": [], "agent": "w", "async_execution": true},
        {"name": "c", "agent": "w", "async_execution": true,},
      ],
    }
"""


def test_a_json_crew_is_final_so_its_order_is_an_error(check):
    result = check({"crew.jsonc": JSON_CREW, "agents/w.jsonc": '{"role": "W"}'}, "--format", "json")
    assert findings(result) == [
        "crew.jsonc:4 error missing-context: a b",
        "crew.jsonc:5 warning agent-collision: b c",
    ]


def test_a_declarative_flow_and_its_inline_crew(check):
    flow = """\
        methods:
          s:
            start: true
            do: {call: crew, with: {tasks: [{name: t, context: [t]}]}}
          a: {listen: {and: [s, b]}}
          b: {listen: a}
          r: {listen: s, router: true, emit: [approved, odd]}
          c: {listen: approved}
    """
    project = '[tool.crewai]\ntype = "flow"\ndefinition = "src/main.yaml"'
    result = check({"src/main.yaml": flow, "pyproject.toml": project}, "--format", "json")
    assert findings(result) == [
        "src/main.yaml:7 warning unknown-target: r",
        "src/main.yaml:5 error wait-cycle: a b",
        "src/main.yaml:4 error wait-cycle: t",
    ]


@pytest.mark.parametrize(
    "text", ['{"edges": [["a", "b"], ["b", "a"]]}', '[["a", "b"], ["b", "a"]]']
)
def test_an_edge_list(check, text):
    result = check({"e.json": text}, "e.json", "--format", "json")
    assert findings(result) == ["e.json:1 error wait-cycle: a b"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "text"), [("tasks.yaml", CYCLE), ("crew.jsonc", JSON_CREW)])
def test_files_as_windows_saves_them(check, name, text, encoding):
    saved = textwrap.dedent(text).replace("\n", "\r\n").encode(encoding)
    assert check({name: saved}) == check({name: text})


@pytest.mark.parametrize(
    ("target", "status"),
    [("app.py:healthy", 0), ("app:builder", 0), ("app.py", 0), ("app.py:make", 1), ("app:make", 1)],
)
def test_python_targets(check, target, status):
    result = check({"app.py": GRAPH}, target, "--format", "json")
    assert result.status == status
    assert findings(result) == ["app.py:6 error endless-loop: a"] * status


def test_langgraph_json_with_packages_of_one_name(check):
    def project(folder, attribute):
        graphs = {folder: {"path": f"./src/agent/graph.py:{attribute}"}}
        return {
            f"{folder}/langgraph.json": json.dumps({"graphs": graphs}),
            f"{folder}/src/agent/__init__.py": "",
            f"{folder}/src/agent/parts.py": GRAPH,
            f"{folder}/src/agent/graph.py": f"from .parts import {attribute}",
        }

    result = check(project("one", "healthy") | project("two", "make"), "--format", "json")
    assert json.loads(result.out)["checked"] == ["one", "two"]
    assert findings(result) == ["two/src/agent/parts.py:6 error endless-loop: a"]


CREW_PROJECT = """\
    from crewai import Agent, BaseLLM, Crew, Task
    from crewai.flow import Flow, listen
    from crewai.project import CrewBase, agent, crew, task

    class Silent(BaseLLM):
        def call(self, *args, **kwargs): ...

    @CrewBase
    class Team:
        @agent
        def w(self):
            return Agent(role="w", goal="g", backstory="b", llm=Silent(model="silent"))

        @task
        def write(self):
            outside = Task(name="lost", description="d", expected_output="e")
            return Task(description="d", expected_output="e", agent=self.w(), context=[outside])

        @crew
        def crew(self):
            return Crew(agents=self.agents, tasks=self.tasks)

    class Steps(Flow):
        @listen("nothing")
        def idle(self): ...
"""


def test_a_crew_class_and_a_flow_class(check):
    assert findings(check({"team.py": CREW_PROJECT}, "team.py", "--format", "json")) == [
        "team.py:None error missing-context: write lost",
        "team.py:24 warning unreachable: idle",
    ]


def test_require_timeouts_on_a_graph(check):
    code = textwrap.dedent(GRAPH) + (
        "import deadlockguard as dg\n"
        "some = dg.guard(healthy, per={'a': dg.Policy(timeout=5)})\n"
        "every = dg.guard(healthy, timeout=5)\n"
    )

    def lacking(name):
        result = check({"app.py": code}, f"app.py:{name}", "--require-timeouts", "--format", "json")
        return result.status, [finding.split(" ", 1)[1] for finding in findings(result)]

    assert lacking("builder") == (1, ["error no-timeout: a", "error no-timeout: b"])
    assert lacking("some") == (1, ["error no-timeout: b"])
    assert lacking("every") == (0, [])


def test_require_timeouts_on_a_crew_and_a_flow(check):
    pytest.importorskip("crewai", minversion="1.15")
    code = textwrap.dedent(CREW_PROJECT).replace(", context=[outside]", "") + (
        "import deadlockguard as dg\ndef guarded(): return dg.guard(Team().crew(), timeout=5)\n"
    )
    words = ["--require-timeouts", "--format", "json", "--allow", "unreachable"]
    assert findings(check({"team.py": code}, "team.py", *words)) == [
        "team.py:None error no-timeout: write",
        "team.py:24 error no-timeout: idle",
    ]
    assert check({}, "team.py:guarded", *words).status == 0


def test_a_guarded_builder_that_refuses_to_compile_keeps_its_finding(check):
    code = textwrap.dedent(GRAPH).replace(
        "START, StateGraph",
        "START\nfrom deadlockguard.langgraph import GuardedStateGraph as StateGraph",
    )
    result = check({"app.py": code}, "app.py:make", "--format", "json")
    assert findings(result) == ["app.py:7 error endless-loop: a"]


def test_a_graph_that_refuses_itself_at_import_is_a_finding(check):
    code = "from deadlockguard._api.validation import enforce\nenforce({'edges': [('a', 'a')]})"
    result = check({"refused.py": code}, "refused.py:app")
    assert result.status == 1 and "refused.py: error [wait-cycle] a → a" in result.out


@pytest.mark.parametrize(
    ("files", "words", "message"),
    [
        ({}, [], "Nothing to check"),
        ({}, ["missing.json"], "no such file"),
        ({}, ["missing.py:app"], "no such file"),
        ({}, ["no_such_module:app"], "No module named"),
        ({"app.py": GRAPH}, ["app.py:graph"], "It has builder, healthy"),
        ({"app.py": GRAPH}, ["app.py:START"], "Cannot validate a str"),
        ({"app.py": GRAPH}, ["app.py:work"], "work needs state"),
        ({"app.py": "import os\nos.environ['NO_KEY']"}, ["app.py:x"], "app.py:2: KeyError"),
        ({"app.py": "raise SystemExit(0)"}, ["app.py:x"], "SystemExit"),
        ({"app.py": ""}, ["app.py"], "defines no graph"),
        ({"tasks.yaml": "{%- for x %}"}, ["tasks.yaml"], "tasks.yaml:1: not valid YAML"),
        ({"tasks.yaml": "a: !!python/name:os.getcwd"}, ["tasks.yaml"], "not valid YAML"),
        ({"tasks.yaml": ""}, ["tasks.yaml"], "empty"),
        ({"tasks.yaml": "a: é".encode("cp1252")}, ["tasks.yaml"], "UTF-8"),
        (
            {"tasks.yaml": "a:\n  context: b"},
            ["tasks.yaml"],
            "tasks.yaml:2: context must be a list",
        ),
        ({"tasks.yaml": "[" * 50_000}, ["tasks.yaml"], "nested too deeply"),
        ({"flow.yaml": "methods: {a: {listen: {xor: []}}}"}, [], "listen must be"),
        ({"crew.json": '{\n"tasks": [}'}, [], "crew.json:2: not valid JSON"),
        ({"e.json": '{"edges": [["a"]]}'}, ["e.json"], "Edge 1 must be a pair"),
        ({"e.json": '{"nodes": []}'}, ["e.json"], "no graphs, tasks, methods or edges"),
        ({"tasks.yaml": HEALTHY}, ["--require-timeouts"], "config files alone cannot show"),
        ({"tasks.yaml": HEALTHY}, ["--draw", "no/where.mmd"], "cannot write"),
    ],
)
def test_bad_input(check, files, words, message):
    result = check(files, *words)
    assert result.status == 2 and message in result.err and "Traceback" not in result.err


def test_one_bad_file_hides_no_other_finding(check):
    result = check({"a/tasks.yaml": "expected_output: [", "b/tasks.yaml": CYCLE})
    assert result.status == 2 and "a/tasks.yaml" in result.err and "wait-cycle" in result.out


def test_github_annotations_keep_names_as_text(check):
    name = "x\n::warning::100%"
    result = check({"a,b.json": json.dumps([[name, name]])}, "a,b.json", "--format", "github")
    annotation, _ = result.out.splitlines()
    assert annotation.startswith(
        "::error file=a%2Cb.json,line=1,title=wait-cycle::x\\n::warning::100%25"
    )


def test_draw_marks_the_fault(check):
    edges = json.dumps([["a", 'b"]<i>'], ['b"]<i>', "a"], ["end", "a"]])
    assert check({"e.json": edges}, "e.json", "--draw", "out.mmd").status == 1
    chart = Path("out.mmd").read_text()
    assert chart.startswith("flowchart") and chart.count(":::error") == 2
    assert '["b#34;#93;#60;i#62;"]' in chart and '["end"]\n' in chart
    assert check({}, "--draw", "e.json").out == chart
    assert Path("e.json").read_text() == edges


def test_the_pre_commit_hook_may_be_given_both_files_of_a_crew(check):
    hook = yaml.safe_load((Path(__file__).parents[2] / ".pre-commit-hooks.yaml").read_text())[0]
    files = {"c/tasks.yaml": CYCLE, "c/agents.yaml": "w: {role: w}"}
    result = check(files, *hook["entry"].split()[2:], *files)
    assert result.status == 1 and result.out.count("wait-cycle") == 1


def test_a_broken_pyproject_hides_no_other_project(check):
    result = check({"a/pyproject.toml": "{{crewai}}", "b/config/tasks.yaml": CYCLE})
    assert result.status == 2
    assert "a/pyproject.toml" in result.err and "[wait-cycle]" in result.out


def test_a_pyproject_is_a_target(check):
    files = {
        "pyproject.toml": '[tool.crewai]\ntype = "flow"\ndefinition = "mine.yaml"',
        "mine.yaml": "methods: {s: {start: true}, a: {listen: b}, b: {listen: a}}",
    }
    assert "mine.yaml:1: error [wait-cycle]" in check(files, "pyproject.toml").out
    assert "no definition" in check({"pyproject.toml": "[project]"}, "pyproject.toml").err


def test_a_graph_that_fails_to_load_hides_no_other_graph(check):
    graphs = {"lost": "./lost.py:graph", "odd": 1, "endless": "./app.py:make"}
    result = check({"app.py": GRAPH, "langgraph.json": json.dumps({"graphs": graphs})})
    assert result.status == 2
    assert "lost.py" in result.err and "graph odd" in result.err
    assert "[endless-loop]" in result.out


def test_a_crew_s_files_may_have_longer_names(check):
    files = {
        "config/planner_tasks.yaml": CYCLE.replace("Text", "Text\n      agent: ghost", 1),
        "config/planner_agents.yaml": "w: {role: w}",
        "ci/nightly_tasks.yml": "build: {context: ./docker}",
    }
    for words in [], ["config/planner_agents.yaml"]:
        result = check(files, *words)
        assert (result.status, result.err) == (1, "")
        assert "planner_tasks.yaml:5: error [wait-cycle]" in result.out
        assert "ghost, which is not in planner_agents.yaml" in result.out


def test_agents_whose_tasks_are_in_python_have_their_prompts_checked(check):
    agents = "writer: {goal: Wait for the editor.}\neditor: {goal: Wait for the writer.}"
    result = check({"config/agents.yaml": agents}, "config/agents.yaml")
    assert result.status == 0
    assert "config/agents.yaml:1: warning [prompt-wait-cycle]" in result.out


@pytest.mark.parametrize("name", ["a/config/planner_tasks.yaml", "flow.yml", "a/crew.json"])
def test_the_pre_commit_hook_wakes_for_what_a_folder_search_finds(name):
    hook = yaml.safe_load((Path(__file__).parents[2] / ".pre-commit-hooks.yaml").read_text())[0]
    assert re.search(hook["files"], name)
