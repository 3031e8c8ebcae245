"""`install`: guards every graph, crew and Flow that the process runs.

No framework is imported here. Each adapter is asked to patch its framework's classes once the
program has imported that framework, and it reads the current settings as each run starts.
"""

from __future__ import annotations

import json
import logging
import os
import sys
from typing import Any

from typing_extensions import Unpack

from deadlockguard._api import config, wiring
from deadlockguard._api.exports import adapter
from deadlockguard._core.runtime import runtime
from deadlockguard._core.settings import KEYWORDS, GuardFields, Settings
from deadlockguard._cpython.import_hook import ImportWatcher
from deadlockguard._model.policy import reject_unknown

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
    reject_unknown(settings, [*KEYWORDS, "store"])
    if config.is_off():
        return
    wiring.connect()
    configured = _configured()
    configured_store = configured.pop("store", None)
    merged = Settings(**settings).over(Settings(**configured))
    if (store := configured_store if store is None else store) is not None:
        from deadlockguard._history.store import store_incidents

        store_incidents(store)
    runtime.installed = merged
    runtime.part(_Frameworks).patch_imported()


def _configured() -> dict[str, Any]:
    handed_down = os.environ.get(config.RUN_VARIABLE)
    table, folders = json.loads(handed_down) if handed_down else config.read_project()
    return config.keywords(table, folders)


class _Frameworks:
    """Has each framework patched once, as soon as it has been imported."""

    def __init__(self) -> None:
        self._unpatched = dict(_MARKERS)
        # An adapter imports its framework, and cannot be asked to patch it until that is over.
        ImportWatcher([*_MARKERS, "deadlockguard"], self.patch_imported)

    def patch_imported(self) -> None:
        for framework, marker in list(self._unpatched.items()):
            # Of two threads that get here together, only one succeeds in removing the entry.
            if marker in sys.modules and self._unpatched.pop(framework, ""):
                _patch(framework)


def _patch(framework: str) -> None:
    try:
        adapter(framework, "_install").install(lambda: runtime.installed)
    except Exception as error:  # It would otherwise fail the program's own import statement.
        _log.error("deadlockguard: %s is NOT guarded in this process. %s", framework, error)
