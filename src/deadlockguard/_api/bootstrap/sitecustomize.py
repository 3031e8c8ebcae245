"""Python runs this file as it starts, because `deadlockguard run` puts its folder on PYTHONPATH.

Every Python that the command starts runs it, also one that is old or cannot import deadlockguard.
So it is written without annotations, and it leaves the real work until a framework is imported.
"""

import os
import sys


def _run_the_hidden_sitecustomize():  # type: () -> None
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


def _watch_imports():  # type: () -> None
    try:
        from deadlockguard._cpython.import_hook import ImportWatcher
    except (ImportError, SyntaxError):
        if _was_meant_to_be_guarded():
            _warn("cannot import deadlockguard", "Add deadlockguard to that environment.")
        return

    def install():  # type: () -> None
        try:
            from deadlockguard._api.install import install_at_first_run

            install_at_first_run()
        except Exception as error:  # It would otherwise fail the program's own import statement.
            _warn("cannot start deadlockguard", str(error))
        watcher.stop()

    watcher = ImportWatcher(("langgraph", "crewai", "deadlockguard"), install)


def _warn(problem, detail):  # type: (str, str) -> None
    subject = "deadlockguard run: " + sys.executable + " " + problem
    sys.stderr.write(subject + ", so what runs in it is NOT guarded. " + detail + "\n")


def _was_meant_to_be_guarded():  # type: () -> bool
    """A build tool or an agent's own script has nothing to guard, and its output is left alone."""
    if os.environ.get("DEADLOCKGUARD_RUN_PID") == str(os.getpid()):
        return True
    packages = (os.path.join(entry, name) for entry in sys.path for name in ("langgraph", "crewai"))
    return any(map(os.path.isdir, packages))


try:
    _run_the_hidden_sitecustomize()
finally:
    _watch_imports()
