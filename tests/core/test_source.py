"""The index of source code, and the positions that Python 3.10 does not record."""

import ast
import gc
import runpy
import sys
import warnings

import pytest

from deadlockguard._cpython import bytecode, lock_source, source

SUSPICIOUS = "x = [y + 1 for y in '\\d']\n"


def test_source_is_parsed_without_a_collection():
    def note(phase, info):
        collections.append(sys._getframe(1).f_code.co_filename)

    collections = []
    gc.callbacks.append(note)
    try:
        source.parse(SUSPICIOUS * 500)
    finally:
        gc.callbacks.remove(note)
    assert gc.isenabled() and (ast.__file__ not in collections or sys.version_info >= (3, 12))


def test_parsing_hides_its_own_warnings_and_no_others(monkeypatch):
    def parse_while_another_thread_warns(*args):
        with pytest.raises(UserWarning):
            warnings.warn("theirs", stacklevel=1)
        warnings.filterwarnings("ignore", "added meanwhile")
        return parse(*args)

    parse = ast.parse
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        before = warnings.filters[:]
        with monkeypatch.context() as patch:
            patch.setattr(ast, "parse", parse_while_another_thread_warns)
            assert source.parse(SUSPICIOUS).body
        assert warnings.filters[1:] == before


def test_a_warning_that_was_shown_once_is_not_shown_again_after_parsing():
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        for _ in range(2):
            warnings.warn("once", stacklevel=1)
            source.parse(SUSPICIOUS)
    assert len(shown) == 1


def test_lambdas_on_one_line_are_told_apart_or_not_read():
    one, other, plus, minus = (lambda s: "a"), (lambda s: s.b), (lambda n: n + 1), (lambda n: n - 1)
    bodies = [ast.unparse(source.definition(f.__code__).node.body) for f in (one, other)]
    assert bodies == ["'a'", "s.b"]
    assert source.definition(plus.__code__) is source.definition(minus.__code__) is None


SHAPES = {
    "with a, b:\n  here()": ["a", "b"],
    "with a: here()": ["a"],
    "with a, here(): pass": ["a"],
    "with a: pass\n here()": [],
    "with a:\n  print(end='',\n   file=here())": ["a"],
    "a.acquire(); here(); a.release()": ["a"],
    "a.acquire(); a.release(); here()": [],
    "a.acquire()\n if b: a.release(); here()\n else: a.release()": [],
    "try: pass\n finally:\n  with a:\n   with b: here()": ["a", "b"],
    "with a:\n  for _ in [1]:\n   with b: pass\n   here()": ["a"],
}


@pytest.mark.parametrize("columns", [True, False])
@pytest.mark.parametrize("shape", SHAPES)
def test_what_is_held_is_read_with_or_without_columns(shape, columns, tmp_path, monkeypatch):
    class Anything:
        __enter__ = __exit__ = acquire = release = write = lambda *args: None

    def here():
        seen.extend(lock_source.read(sys._getframe(1)).held)
        return Anything()

    def lines_only(code):
        return [step._replace(start=None, end=None) for step in instructions(code)]

    seen, instructions = [], bytecode.instructions
    if not columns:
        monkeypatch.setattr(bytecode, "instructions", lines_only)
    path = tmp_path / "app.py"
    path.write_text(f"def f(a, b, here):\n {shape}\n")
    runpy.run_path(str(path))["f"](Anything(), Anything(), here)
    assert [ast.unparse(use.lock) for use in seen if not use.released] == SHAPES[shape]
