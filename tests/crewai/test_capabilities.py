"""What the adapter does when a release of CrewAI lacks a name that it relies on."""

import json
from pathlib import Path

import pytest

from deadlockguard.crewai import _capabilities, _compat, _handlers
from tests.crewai.kit import needs, needs_flows
from tests.support import run_script

ROOT = str(Path(__file__).parents[2])
METHODS = {
    str(method): capability for capability in _capabilities.ALL for method in capability.methods
}


def test_every_wrapped_method_belongs_to_one_capability():
    assert METHODS.keys() == _handlers.HANDLERS.keys()


@needs_flows
def test_everything_is_on_from_the_first_release_that_has_flows():
    assert {c.name: c.fault for c in _capabilities.ALL if not c.is_on} == {}


def test_crews_are_supported_on_every_release():
    basics = ("TASKS", "MODELS", "TOOLS", "EVENTS", "PARTIAL_RESULTS", "EXECUTION_TIME", "SETUP")
    assert [name for name in basics if not getattr(_capabilities, name).is_on] == []


def test_a_method_whose_parameters_have_changed_is_not_wrapped(monkeypatch):
    monkeypatch.setattr(_compat.need("Task"), "_execute_core", lambda self, request: None)
    changed = _capabilities.Capability("tasks", "", _capabilities.TASKS.methods)
    assert changed.fault == "it has no Task._execute_core(agent, context, tools)"


@needs(_capabilities.REVIEWS)
def test_crewais_prompts_read_through_input(capsys):
    assert _compat.reading_with(lambda: "typed", _compat.review_prompt())(None) == "typed"


# A release that renames something is made by compiling CrewAI's source with that word replaced.
RENAMED = """
    import importlib.machinery, json, logging, re, sys, threading
    sys.dont_write_bytecode = True
    sys.path.insert(0, {root!r})
    word = re.compile(r"\\b(" + "|".join({names!r}) + r")\\b")
    get_code = importlib.machinery.SourceFileLoader.get_code

    def renaming(loader, name):
        source = loader.get_source(name) if name.partition(".")[0] == "crewai" else ""
        if not word.search(source):
            return get_code(loader, name)
        return compile(word.sub(r"\\1_moved", source), loader.path, "exec", dont_inherit=True)

    importlib.machinery.SourceFileLoader.get_code = renaming
    from tests.crewai.kit import *
    from crewai.flow import listen, start

    warnings = []
    handler = logging.Handler()
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("deadlockguard").addHandler(handler)

    def outcome(function):
        try:
            return str(function())
        except dg.GuardError as error:
            return str(error)

    forever = lambda: threading.Event().wait()
    own = {{"s": dg.Policy(timeout=0.2, fallback=lambda: "went on")}}
    blocked = task("s", using(forever, name="other"))
    tasks = task("t", using(str), async_execution=True), last_task(), blocked
    Blocked = flow(a=(start(), ""), s=(listen("a"), forever))
    results = [
        outcome(lambda: dg.guard(crew(*tasks), per=own).kickoff()),
        outcome(lambda: dg.guard(Blocked(), per=own).kickoff()),
        outcome(dg.agent_endpoint(lambda: crew(last_task()).kickoff())),
    ]
    with open("found.json", "w") as file:
        json.dump([results, [w for w in warnings if "are off" in w]], file)
"""

REQUIRED = (_capabilities.TASKS, _capabilities.FLOWS)
PRIVATE = [
    name
    for path, c in METHODS.items()
    if c not in REQUIRED
    if (name := path.split(".")[1])[0] == "_"
]
ATTRIBUTES = [
    *("_event_id_stack", "_save_file", "_condition_satisfied", "_prompt_input", "_pending_events"),
    *("_request_human_feedback", "_original_role", "_original_description", "_original_tool"),
    *("_loop_thread", "_methods", "_completed_methods", "_fired_or_listeners"),
]


def with_renamed(folder, names):
    run_script(folder, RENAMED.format(root=ROOT, names=names), timeout=170)
    return json.loads((folder / "found.json").read_text())


@needs_flows
@pytest.mark.timeout(180)
def test_crews_and_flows_are_guarded_without_any_of_the_optional_names(tmp_path):
    results, [warning] = with_renamed(tmp_path, PRIVATE + ATTRIBUTES)
    assert results == ["went on", "went on", "ok"]
    lost = {METHODS[path].name for path in METHODS if path.split(".")[1] in PRIVATE}
    lost |= {"failure events", "output files", "dropped work in Flows"}
    assert {line.split(":")[0].strip() for line in warning.splitlines()[1:-1]} == lost


@pytest.mark.parametrize("path", [path for path in METHODS if "._" in path and "__" not in path])
def test_each_private_method_turns_off_its_own_capability(monkeypatch, path):
    capability = METHODS[path]
    [method] = [method for method in capability.methods if str(method) == path]
    if not (capability.is_on and method.is_needed()):
        pytest.skip("this release does not have it")
    monkeypatch.setattr(_compat.need(method.owner), method.name, None)
    assert path in _capabilities.Capability("", "", capability.methods).fault


@needs_flows
@pytest.mark.timeout(180)
def test_without_a_required_name_guard_refuses_and_guarded_code_warns(tmp_path):
    [crew, flow, hidden], [warning] = with_renamed(tmp_path, ["_execute_core", "_execute_method"])
    assert "cannot guard crews and agents" in crew and "Task._execute_core" in crew
    assert "cannot guard Flows" in flow and "Upgrade deadlockguard" in flow
    assert hidden == "ok" and "crews and agents are not guarded" in warning


def test_a_release_that_is_too_old_gives_one_clear_error(tmp_path):
    (tmp_path / "crewai.py").write_text('__version__ = "0.203.1"\nclass Crew: ...\n')
    script = """
        import logging, sys, crewai, deadlockguard as dg
        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        try:
            dg.guard(crewai.Crew())
        except dg.GuardError as error:
            print(error)
        work = dg.agent_endpoint(lambda: "works")
        print(work(), work())
    """
    error, warning, last = run_script(tmp_path, script).splitlines()
    assert "0.203.1" in error and "Upgrade to crewai 1.6" in error
    assert ("run unguarded" in warning, last) == (True, "works works")


@pytest.mark.timeout(180)
def test_importing_patches_nothing(tmp_path):
    script = """
        import builtins, threading
        import crewai

        def state():
            classes = crewai.Crew, crewai.Task, crewai.Agent, crewai.Flow, crewai.BaseLLM
            return [dict(vars(c)) for c in classes], builtins.input, threading.enumerate()

        before = state()
        from deadlockguard.crewai import GuardedCrew
        print(state() == before)
    """
    assert run_script(tmp_path, script, timeout=170) == "True\n"
