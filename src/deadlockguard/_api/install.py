"""`install`: guards every graph, crew and Flow that the process runs.

No framework is imported here. Each adapter is asked to patch its framework's classes once the
program has imported that framework, and it reads the current settings as each run starts.

Under `deadlockguard run`, an import has only the framework's entry points wrapped. The first call
of one loads the rest, so a process that runs nothing never pays for that.

Guarantees:
- The wrappers of the entry points stay, so a method that was looked up before the load is guarded.
- A thread that finds the load unfinished never goes on without it. Each step may be done twice.
- No lock of ours is taken as an import ends, because Python then holds that module's lock.
"""

from __future__ import annotations

import json
import logging
import os
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from deadlockguard._api import config
from deadlockguard._api.exports import adapter
from deadlockguard._core.runtime import mutex, runtime
from deadlockguard._cpython.import_hook import ImportWatcher
from deadlockguard._model.policy import reject_unknown

if TYPE_CHECKING:
    from deadlockguard._core.settings import GuardFields, Settings

#: The module whose presence shows that a framework's graphs, crews or Flows can be run.
_MARKERS = {"langgraph": "langgraph.pregel", "crewai": "crewai"}

_log = logging.getLogger("deadlockguard")


def install(
    *, store: str | os.PathLike[str] | None = None, **settings: Unpack[GuardFields]
) -> None:
    """Guard every graph, crew and Flow that this process runs from now on, whenever it was built.

    The keywords are those of `guard`, and `store` is the file of `store_incidents`. They win over
    the options of `deadlockguard run` and `[tool.deadlockguard]` in the nearest pyproject.toml.
    An object's own `guard(...)` wins over all three. A second call replaces the first.
    """
    from deadlockguard._core.settings import KEYWORDS

    reject_unknown(settings, [*KEYWORDS, "store"])
    _tell_run()
    if config.is_off():
        return
    runtime.installed = _settings(_configured(), store, **settings)
    runtime.part(_Frameworks).patch_imported()


def install_at_first_run() -> None:
    """Do what `install()` does, but leave the loading until something runs."""
    _tell_run()
    if not config.is_off():
        runtime.part(_Frameworks).defer(_configured())


def _tell_run() -> None:
    """Let `deadlockguard run` know that the guard has reached a process."""
    with suppress(KeyError, OSError):  # The file goes once one process has touched it.
        os.utime(os.environ[config.TOUCH_VARIABLE])


def _configured() -> dict[str, Any]:
    handed_down = os.environ.get(config.RUN_VARIABLE)
    table, folders = json.loads(handed_down) if handed_down else config.read_project()
    return config.keywords(table, folders)


def _settings(
    configured: dict[str, Any], store: str | os.PathLike[str] | None = None, **given: Any
) -> Settings:
    """Load the guard, open the store, and return the given keywords over the configured ones."""
    from deadlockguard._api import wiring
    from deadlockguard._core.settings import Settings
    from deadlockguard._history.store import store_incidents

    wiring.connect()
    fields = {key: value for key, value in configured.items() if key != "store"}
    merged = Settings(**given).over(Settings(**fields))
    if (store := configured.get("store") if store is None else store) is not None:
        store_incidents(store)
    return merged


class _Frameworks:
    """Has each framework patched as soon as it has been imported."""

    def __init__(self) -> None:
        #: These are the keywords of an installation that has yet to be loaded.
        self._deferred: dict[str, Any] | None = None
        #: Each is a framework and the function of its adapter that has been called.
        self._done: set[tuple[str, str]] = set()
        #: A child that is forked in the middle of the load could never finish its imports.
        self._loading = threading.RLock()
        self.before_fork, self.after_fork = self._loading.acquire, self._loading.release
        # An adapter imports its framework, and cannot be asked to patch it until that is over.
        self._watcher = ImportWatcher([*_MARKERS, "deadlockguard"], self._after_import)

    def defer(self, configured: dict[str, Any]) -> None:
        self._deferred = configured
        self._after_import()

    def patch_imported(self) -> None:
        self._tell_adapters("install", lambda: runtime.installed)

    def _after_import(self) -> None:
        if self._deferred is None:
            self.patch_imported()
        elif "deadlockguard._api.wiring" in sys.modules:  # The program uses the guard itself.
            self._watcher.unwatched(self._load)
        else:
            self._tell_adapters("wrap_entry_points", self._before_run)

    def _before_run(self) -> None:
        if self._deferred is not None:
            with self._loading:
                self._watcher.unwatched(self._load)

    def _load(self) -> None:
        if (configured := self._deferred) is None:
            return
        try:
            settings = _settings(configured)
        except Exception as error:  # It would otherwise fail the program's own run or import.
            _log.error("deadlockguard: this process is NOT guarded. %s", error)
        else:
            with mutex:  # The program's own call of `install` wins.
                runtime.installed = runtime.installed or settings
            self.patch_imported()
        self._deferred = None

    def _tell_adapters(self, function: str, argument: object) -> None:
        for framework, marker in _MARKERS.items():
            if marker in sys.modules and (framework, function) not in self._done:
                self._watcher.unwatched(self._tell, framework, function, argument)

    def _tell(self, framework: str, function: str, argument: object) -> None:
        try:
            # Another thread may still be importing it, and will then import the adapter too.
            __import__(_MARKERS[framework])
            getattr(adapter(framework, "_install"), function)(argument)
        except Exception as error:  # It would otherwise fail the program's own import statement.
            self._done.add((framework, "install"))
            _log.error("deadlockguard: %s is NOT guarded in this process. %s", framework, error)
        self._done.add((framework, function))
