"""Reading a line on a thread that may be left behind."""

import os
import pty
import sys

import pytest

import deadlockguard as dg
from deadlockguard._waits.console import read_line
from tests.crewai.kit import is_nobody_reading
from tests.support import spawn, until


@pytest.fixture(params=["pipe", "terminal"])
def typed(request, monkeypatch):
    read, write = os.pipe() if request.param == "pipe" else pty.openpty()[::-1]
    with open(read, encoding="utf-8") as stdin, open(write, "wb", buffering=0) as keys:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield keys


def test_lines_come_one_at_a_time_even_after_a_plain_read(typed, capsys):
    typed.write("first\nzwölf\n\n".encode())
    assert sys.stdin.readline() == "first\n"
    assert [spawn(read_line, "? ").result(20) for _ in range(2)] == ["zwölf", ""]
    assert (capsys.readouterr().out, os.get_blocking(sys.stdin.fileno())) == ("? ? ", True)


def test_the_end_of_input(typed):
    typed.write(b"\x04") if sys.stdin.isatty() else typed.close()
    assert isinstance(spawn(read_line).exception(20), EOFError)


def test_an_abandoned_reader_leaves_the_next_line(typed):
    assert dg.agent_endpoint(read_line, timeout=0.1, fallback=lambda: "none")() == "none"
    until(is_nobody_reading)
    typed.write(b"mine\n")
    assert spawn(read_line).result(20) == "mine"


def test_a_replaced_input_is_used(monkeypatch):
    monkeypatch.setattr("builtins.input", lambda prompt: f"reply to {prompt}")
    assert spawn(read_line, "x").result(20) == "reply to x"
