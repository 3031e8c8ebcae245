import os
import signal
import sys
import venv

import pytest

HANGS = """
    import threading
    import deadlockguard as dg

    @dg.agent_endpoint(timeout=0.01, fallback=lambda: "fallback")
    def research():
        threading.Event().wait(1)
        return "own answer"

    print(research())
"""


def test_the_command_keeps_its_arguments_input_and_exit_status(project):
    script = "import sys, deadlockguard.errors; print(sys.argv[1:], input()); sys.exit(7)"
    process = project.start_guarded("--", sys.executable, "-c", script, "--timeout", "--", "")
    assert process.communicate("typed\n") == ("['--timeout', '--', ''] typed\n", "")
    assert process.returncode == 7


def test_signals_reach_the_command(project):
    process = project.start_guarded("sh", "-c", "echo $$; exec sleep 60")
    assert int(process.stdout.readline()) == process.pid
    process.send_signal(signal.SIGPIPE)  # Python ignores this one, and must not pass that on.
    assert process.wait() == -signal.SIGPIPE


def test_a_program_without_a_framework_loads_next_to_nothing(project):
    loaded = project.run_app("""
        import sys, threading
        print(threading.active_count(), [entry for entry in sys.path if "bootstrap" in entry])
        print(*(name for name in sys.modules if name.startswith(("deadl", "langg", "crewai"))))
    """)
    state, modules = loaded.splitlines()
    light = {"deadlockguard", "_api", "exports", "_cpython", "import_hook"}
    assert state == "1 []" and {name.rpartition(".")[2] for name in modules.split()} == light


def test_an_existing_sitecustomize_still_runs(project, monkeypatch):
    theirs = project.write("site/sitecustomize.py", "print('theirs'); MARK = 17")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(theirs.parent), *sys.path]))
    printed = project.run_app("import sitecustomize; print(sitecustomize.MARK)")
    assert printed.split() == ["theirs", "theirs", "17"]  # The first is `deadlockguard`'s own.


def test_a_python_that_cannot_import_us_says_so_if_it_has_anything_to_guard(project):
    venv.create(project.path / "bare")
    python = project.path / "bare/bin/python"
    # A PYTHONPATH that leads to this checkout must not reach the bare Python.
    bare = f'PYTHONPATH="${{PYTHONPATH%%:*}}" exec {python} -c'
    done = project.run("sh", "-c", f"{bare} 'print(17)'")
    assert done.stdout == "17\n" and f"{python} cannot import deadlockguard" in done.stderr
    as_a_child = ["sh", "-c", f"({bare} pass); true"]
    assert "cannot import" not in project.run(*as_a_child).stderr
    next(project.path.glob("bare/lib/*/site-packages")).joinpath("crewai").mkdir()
    assert "cannot import deadlockguard" in project.run(*as_a_child).stderr


@pytest.fixture
def scratch(project, monkeypatch):
    """The folder for temporary files of a project that has a stand-in for a framework."""
    project.write("app.py", "import langgraph")
    project.write("langgraph/__init__.py", "")
    (folder := project.path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


@pytest.mark.parametrize(
    ("launcher", "warnings"),
    [
        ("PYTHONPATH=src {python} app.py", 1),
        ("{python} -E app.py", 1),
        ("exec env -i {python} app.py", 1),
        ('{python} -c \'import subprocess as s; s.run(["{python}", "app.py"], env=dict())\'', 1),
        ('{python} -c \'import subprocess as s; s.run(["{python}", "app.py"])\'', 0),
        ("exec 3>&- 4>&-; (sleep 0.2; {python} app.py) &", 0),
    ],
)
def test_a_command_that_guarded_nothing_says_so_as_it_ends(project, scratch, launcher, warnings):
    done = project.run("sh", "-c", launcher.format(python=sys.executable))
    assert (done.returncode, done.stdout, list(scratch.iterdir())) == (0, "", [])
    assert done.stderr.count("NOTHING was guarded") == len(done.stderr.splitlines()) == warnings


def test_the_warning_survives_ctrl_c_and_is_no_child_of_the_command(project, scratch):
    script = """
        import os, time
        try:
            os.wait()
        except ChildProcessError:
            print("no children", flush=True)
            time.sleep(60)
    """
    process = project.start_guarded(sys.executable, project.write("app.py", script))
    assert process.stdout.readline() == "no children\n"
    os.killpg(process.pid, signal.SIGINT)
    assert "NOTHING was guarded" in process.communicate()[1]


def test_a_server_that_guards_nothing_is_warned_of_while_it_runs(project, scratch):
    script = """
        from deadlockguard._cli import main, unguarded
        unguarded.PATIENCE = 0
        main(["run", "cat"])
    """
    process = project.start(sys.executable, project.write("hasty.py", script))
    assert "NOTHING has yet been guarded" in process.stderr.readline()
    assert process.communicate("still up") == ("still up", "")


def test_nothing_is_said_with_the_mode_off_or_without_a_folder(project, scratch):
    assert project.run("--mode", "off", "true").stderr == ""
    scratch.rmdir()
    assert project.run("echo", "ran").stdout == "ran\n"


def test_a_broken_installation_is_named_and_the_program_goes_on(project):
    project.write("langgraph/__init__.py", "")
    script = "import sys; sys.modules['typing_extensions'] = None; import langgraph; print('ran')"
    done = project.run(sys.executable, "-c", script)
    assert done.stdout == "ran\n" and "NOT guarded. import of typing_extensions" in done.stderr


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ([], 2, "Give a command"),
        (["--timeout", "soon", "echo", "ran"], 2, "timeout='soon' is not valid"),
        (["--mode", "on", "echo", "ran"], 2, '"enforce", "observe" or "off"'),
        (["--timeuot=1", "echo", "ran"], 2, "--model-timeout"),
        (["--store", "app.py", "echo", "ran"], 2, "app.py holds something else"),
        ([sys.executable, "-I", "app.py"], 2, "With -I, Python would start without the guard"),
        (["no-such-program"], 127, "no-such-program cannot be started"),
        (["./app.py"], 126, "Permission denied"),
    ],
)
def test_a_mistake_is_refused_before_the_command_starts(project, words, status, said):
    project.write("app.py", "print('ran')")
    done = project.run(*words)
    assert (done.returncode, done.stdout) == (status, "") and said in done.stderr
    assert "NOTHING" not in done.stderr


def test_a_bad_file_stops_the_start_unless_everything_is_off(project, monkeypatch):
    project.configure("timeuot = 1")
    done = project.run("echo", "ran")
    assert (done.returncode, done.stdout) == (2, "") and "model_timeout" in done.stderr
    monkeypatch.setenv("DEADLOCKGUARD_MODE", "of")
    assert "DEADLOCKGUARD_MODE='of' is not valid" in project.run("echo", "ran").stderr
    monkeypatch.setenv("DEADLOCKGUARD_MODE", "off")
    assert project.run("echo", "ran").stdout == "ran\n"


def test_options_win_over_the_file_and_the_environment_over_both(project, monkeypatch):
    project.configure('mode = "observe"')
    assert project.run_app(HANGS) == "own answer"
    assert project.run_app(HANGS, "--mode", "enforce") == "fallback"
    monkeypatch.setenv("DEADLOCKGUARD_MODE", "observe")
    assert project.run_app(HANGS, "--mode", "enforce") == "own answer"


def test_install_in_the_program_keeps_the_options(project):
    script = "\n    import deadlockguard; deadlockguard.install(retries=0)" + HANGS
    assert project.run_app(script, "--mode", "observe") == "own answer"


def test_the_settings_reach_a_child_in_another_folder(project):
    project.configure('mode = "observe"\nstore = "runs.db"')
    child = project.write("child.py", HANGS)
    script = f"import subprocess, sys; subprocess.run([sys.executable, {str(child)!r}], cwd='/')"
    assert project.run_app(script) == "own answer"
    assert (project.path / "runs.db").exists()
