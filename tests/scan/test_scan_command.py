import gzip
import io
import json
import subprocess
import sys

import pytest

from deadlockguard._cli import main
from deadlockguard._scan import stream
from tests.loops.talk import dialogue, said

LOOP = dialogue(['Send the "scope", Zoë.'] * 4, ["Send the data."] * 4)
LINES = "".join(json.dumps(entry, ensure_ascii=False) + "\n" for entry in LOOP)
COMMAND = [sys.executable, "-m", "deadlockguard", "scan", "--lexical"]
FORMS = {
    "array": json.dumps(LOOP).encode(),
    "indented": json.dumps(LOOP, indent=2).encode(),
    "lines": LINES.encode(),
    "Windows": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "PowerShell": LINES.encode("utf-16"),
}


@pytest.fixture
def scan(tmp_path, capsys):
    def scan(data, *options):
        (tmp_path / "run.json").write_bytes(data)
        code = main(["scan", str(tmp_path / "run.json"), "--lexical", *options])
        return code, *capsys.readouterr()

    return scan


@pytest.mark.parametrize("data", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_same_result(scan, data):
    code, out, _ = scan(data)
    assert (code, json.loads(out)["culprit_agents"]) == (1, ["researcher", "reviewer"])
    assert out == scan(FORMS["array"])[1]


@pytest.mark.parametrize("data", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("size", [4, 5, 7, 64])
def test_entries_may_be_cut_anywhere(data, size):
    file = io.BytesIO(data)
    assert list(stream.read_values(lambda: file.read(size))) in (LOOP, [LOOP])


def test_a_gzipped_file_is_read_and_a_damaged_one_is_refused(tmp_path):
    path, data = tmp_path / "run.json.gz", gzip.compress(LINES.encode())
    for content, code in ((data, 1), (data[:-9], 2), (data[:10] + b"\xff" * 9, 2), (b"[]", 2)):
        path.write_bytes(content)
        assert main(["scan", str(path), "--lexical"]) == code


def test_a_normal_run_exits_with_0(scan):
    code, out, _ = scan(json.dumps(LOOP[:2]).encode())
    assert (code, json.loads(out)["status"]) == (0, "NORMAL")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (LINES.encode() + b"{oops}\n", "entry 9, line 9: not valid JSON"),
        (FORMS["array"][:-1], "never ends"),
        (FORMS["array"][:-9], "entry 8, line 1: not valid JSON"),
        (b'[{"agent_id": "a", "output": ""}, {"output": ""}]', 'entry 2: it has no "agent_id"'),
        (b'{"agent_id": "Zo\xeb", "output": ""}', "not UTF-8"),
        (b"[" * 100_000, "entry 1"),
    ],
    ids=range(7),
)
def test_bad_input_exits_with_2_and_names_the_cause(scan, data, cause):
    code, out, error = scan(data)
    assert (code, out) == (2, "")
    assert cause in error


def test_an_entry_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(stream, "MAX_ENTRY", 1000)
    chunks = iter([b'{"output": "'])
    with pytest.raises(ValueError, match="longer than 1,000"):
        list(stream.read_values(lambda: next(chunks, b"x" * 100)))


def test_a_missing_file_is_bad_input(tmp_path, capsys):
    assert main(["scan", str(tmp_path / "none.json")]) == 2
    assert "none.json" in capsys.readouterr().err


def test_text_for_people_holds_no_control_codes(scan):
    code, out, _ = scan(json.dumps([said("\x1b[2Ja", "", "stuck")]).encode(), "--format", "text")
    assert code == 1
    assert "\\x1b[2Ja reports that it is stuck (entries 1)" in out


@pytest.mark.parametrize(("entries", "code"), [(2, 3), (8, 1)])
def test_a_pipe_that_stays_open_is_answered_within_the_budget(entries, code):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "--budget", "1"], **pipes) as process:
        process.stdin.write("".join(LINES.splitlines(keepends=True)[:entries]).encode())
        process.stdin.flush()
        coverage = json.load(process.stdout)["coverage"]
        assert process.wait() == code
    assert (coverage["entries_read"], coverage["read_to_end"]) == (entries, False)
