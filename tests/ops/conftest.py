import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import suppress

import pytest

from deadlockguard._cli import main


class Project:
    """A user's folder, and the commands that they start in it."""

    def __init__(self, path):
        self.path, self.started = path, []

    def write(self, name, text):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text), "utf-8")
        return file

    def configure(self, text):
        self.write("pyproject.toml", "[tool.deadlockguard]\n" + textwrap.dedent(text))

    def start(self, *command, **options):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = subprocess.Popen(command, text=True, start_new_session=True, **pipes | options)
        self.started.append(process)
        return process

    def start_guarded(self, *words, **options):
        return self.start(sys.executable, "-m", "deadlockguard", "run", *words, **options)

    def run(self, *words, **options):
        """`deadlockguard run`, to its end."""
        process = self.start_guarded(*words, **options)
        output, errors = process.communicate()
        return subprocess.CompletedProcess(words, process.returncode, output, errors)

    def run_app(self, text, *options):
        """What a script prints under `deadlockguard run`."""
        done = self.run(*options, "--", sys.executable, self.write("app.py", text))
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty project as the working folder. Its processes are apart from all others in `top`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DEADLOCKGUARD_MODE", raising=False)
    project = Project(tmp_path)
    with tempfile.TemporaryDirectory() as sockets:  # A socket's path must be short.
        monkeypatch.setenv("DEADLOCKGUARD_TOP_DIR", sockets)
        yield project
        for process in project.started:
            with process, suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def command(project, capsys):
    """Runs a subcommand in this process. Returns its exit status, output and errors."""

    def command(*words):
        capsys.readouterr()
        return main([str(word) for word in words]), *capsys.readouterr()

    return command


@pytest.fixture
def top(command):
    """The activities that `deadlockguard top` lists, or those of one name."""

    def top(name=None, *words):
        status, output, errors = command("top", "--once", "--format", "json", *words)
        assert status == 0, errors
        time.sleep(0.02)  # A test that polls must leave the processor to the program.
        return [
            found for found in json.loads(output)["activities"] if name in (None, found["name"])
        ]

    return top
