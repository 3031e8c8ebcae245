"""What the adapter assumes of CrewAI's private names."""

import pytest
from crewai import Agent
from crewai.events import crewai_event_bus
from crewai.events.types.llm_events import LLMStreamChunkEvent

import deadlockguard as dg
from deadlockguard.crewai import _compat
from tests.crewai.kit import crew, last_task, recorded_events, using
from tests.support import run_script

METHODS = [(kind, entry[0]) for kind, table in _compat.METHODS.items() for entry in table.values()]


@pytest.fixture
def unchecked():
    _compat.check.cache_clear()
    yield
    _compat.check.cache_clear()


@pytest.mark.parametrize(("kind", "name"), METHODS)
def test_guard_fails_clearly_if_a_method_has_gone(unchecked, monkeypatch, kind, name):
    app = crew(last_task())
    monkeypatch.setattr(Agent if kind == "agent" else _compat.KINDS[kind], name, None)
    with pytest.raises(dg.GuardError, match=f"cannot guard crewai 1.*{name}"):
        dg.guard(app)


def test_guard_fails_clearly_if_parameters_have_changed(unchecked, monkeypatch):
    monkeypatch.setattr(_compat.KINDS["task"], "_execute_core", lambda self, request: None)
    with pytest.raises(dg.GuardError, match=r"_execute_core\(agent, context, tools\)"):
        dg.guard(crew(last_task()))


def test_guard_fails_clearly_if_an_attribute_has_gone(unchecked, monkeypatch):
    monkeypatch.delattr(_compat.KINDS["task"], "_save_file")
    with pytest.raises(dg.GuardError, match="_save_file"):
        dg.guard(crew(last_task()))


def test_a_sink_runs_first_and_its_exception_stops_the_event():
    def sink(source, event):
        raise KeyError

    with recorded_events() as seen:
        _compat.put_sink_first(sink)
        with pytest.raises(KeyError):
            crewai_event_bus.emit(None, LLMStreamChunkEvent(chunk="x", call_id="1"))
    assert seen == []


def test_an_executor_announces_itself_and_owns_its_tools():
    who = using(str)
    with recorded_events() as seen:
        who.kickoff("Go.")
    who.create_agent_executor()
    assert "flow_started" in [event.type for event in seen]
    [own] = who.agent_executor.tools
    assert (own is not who.tools[0], own._original_tool is who.tools[0]) == (True, True)


def test_crewais_prompts_read_through_input(capsys):
    assert _compat.reading_with(lambda: "typed", _compat.review_prompt())(None) == "typed"


def test_importing_patches_nothing(tmp_path):
    script = """
        import builtins, threading
        import crewai
        from crewai.agents.agent_executor import AgentExecutor
        from crewai.hooks.dispatch import InterceptionPoint, get_hooks

        def state():
            classes = crewai.Crew, crewai.Task, crewai.Agent, crewai.Flow, AgentExecutor
            hooks = [get_hooks(point) for point in InterceptionPoint]
            return [dict(vars(c)) for c in classes], hooks, builtins.input, threading.enumerate()

        before = state()
        from deadlockguard.crewai import GuardedCrew
        print(state() == before)
    """
    assert run_script(tmp_path, script) == "True\n"
