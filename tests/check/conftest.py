import re
import sys
import textwrap
from types import SimpleNamespace

import pytest

from deadlockguard._cli import main


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """Write `files`, run the command, and give its status and output."""
    monkeypatch.chdir(tmp_path)

    def run(files, *words):
        for name, content in files.items():
            for framework in re.findall(r"from (crewai|langgraph)\b", str(content)):
                pytest.importorskip(framework)
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(
                content if isinstance(content, bytes) else textwrap.dedent(content).encode()
            )
        status = main(["check", *words])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    yield run
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in f"{vars(module).get('__file__')} {vars(module).get('__path__')}":
            del sys.modules[name]
