import inspect
import sys

import pytest

import deadlockguard as dg
from deadlockguard._api import config
from deadlockguard._model.durations import AUTO


@pytest.fixture
def read(project):
    def read(text):
        project.configure(text)
        return config.keywords(*config.read_project())

    return read


def test_a_table_becomes_keywords(read):
    keywords = read("""
        timeout = 60
        model_timeout = "auto"
        max_repeats = "none"
        fallback = "skip"
        allow = ["cycle"]
        prices = { my-model = [0.5, 1.5] }
        per."gpt-4.1" = { model_timeout = 2.5 }
        per.approve.person = { name = "editor", default = "no" }
    """)
    assert keywords == {
        "timeout": 60,
        "model_timeout": AUTO,
        "max_repeats": None,
        "fallback": dg.SKIP,
        "allow": {"cycle"},
        "prices": {"my-model": [0.5, 1.5]},
        "per": {
            "gpt-4.1": dg.Policy(model_timeout=2.5),
            "approve": dg.Policy(person=dg.Person("editor", default="no")),
        },
    }


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("timeuot = 1", ["'timeuot'", "model_timeout", "store"]),
        ("model-timeout = 1", ["'model-timeout'", "model_timeout"]),
        ('timeout = "60s"', ["timeout='60s'", "seconds", "auto"]),
        ("timeout = -1", ["timeout=-1"]),
        ("timeout = nan", ["timeout=nan"]),
        ("run_timeout = true", ["run_timeout=True"]),
        ("max_steps = 1.5", ["whole number"]),
        ('mode = "observing"', ["enforce", "observe", "off"]),
        ('acyclic = "false"', ["true or false"]),
        ('allow = ["cycles"]', ["'cycles'", "wait-cycle"]),
        ("allow = 3", ["list of rules"]),
        ("store = 3", ["path"]),
        ("per = 3", ["per=3", "table"]),
        ("per.write = 3", ["per.write=3", "table"]),
        ("per.write.store = 'x'", ["per.write", "'store'", "retries"]),
        ("per.gpt-4.1.timeout = 3", ["needs quotes"]),
        ('fallback = "cached"', ['"skip" or "module:function"']),
        ('fallback = "nowhere:cached"', ["no module nowhere"]),
        ('fallback = "json:nothing_like_it"', ["json has no nothing_like_it"]),
        ('person = { nmae = "x" }', ["'nmae'", "needs"]),
        ("timeout = 60 s", ["line 2"]),
    ],
)
def test_a_mistake_is_named_with_its_file(read, text, words):
    with pytest.raises(dg.GuardError) as caught:
        read(text)
    assert [word for word in ["pyproject.toml", *words] if word not in str(caught.value)] == []


@pytest.mark.parametrize("name", ["deadlockguard", "tools.deadlockguard", "tool.Deadlock-Guard"])
def test_a_misspelt_table_is_not_passed_over(project, name):
    project.write("pyproject.toml", f"[{name}]\ntimeout = 1")
    with pytest.raises(dg.GuardError, match=r"Write \[tool.deadlockguard\]"):
        config.read_project()


def test_the_nearest_file_is_read_and_the_store_lies_beside_it(project, monkeypatch):
    project.configure("timeout = 1")
    project.write("service/pyproject.toml", "\ufeff[tool.deadlockguard]\r\nstore = 'runs.db'\r\n")
    monkeypatch.chdir(project.write("service/src/app.py", "").parent)
    assert config.read_project()[0] == {"store": str(project.path / "service/runs.db")}
    monkeypatch.setenv("DEADLOCKGUARD_STORE", "elsewhere.db")
    assert config.read_project()[0] == {}


def test_a_named_function_is_imported_only_when_it_is_needed(read, project, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    project.write("src/shop_app/spares.py", "def cached(topic): return f'old {topic}'")
    fallback = read('fallback = "shop_app.spares:cached"')["fallback"]
    assert "shop_app" not in sys.modules
    assert list(inspect.signature(fallback).parameters) == ["topic"]
    assert fallback("news") == "old news"
