"""Says when the program has imported a package, so that we need not import it ourselves.

The callback runs when the outermost import of a watched package ends. Any earlier, it would meet
modules that are half executed, because watched packages may import one another. The module keeps
its own loader, and no other import is touched.

Every Python under `deadlockguard run` loads this file, so it imports next to nothing.
"""

from __future__ import annotations

import sys
from _thread import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, TypeVar

    T = TypeVar("T")


class ImportWatcher:
    """From when it is made, it calls `callback` after each import from one of `packages`.

    With `others_wait`, a thread that takes such a module from `sys.modules` in the middle of its
    import waits for a name that is still missing, as an `import` statement would.
    """

    def __init__(
        self, packages: Collection[str], callback: Callable[[], object], others_wait: bool = False
    ) -> None:
        self._packages, self.callback, self.others_wait = packages, callback, others_wait
        #: These threads are inside a watched import.
        self._busy: set[int] = set()
        sys.meta_path.insert(0, self)

    def stop(self) -> None:
        # Leaving `sys.meta_path` would make another thread's import skip a finder.
        self._packages = ()

    def unwatched(self, function: Callable[..., T], *arguments: object) -> T:
        """Call `function`, and let the imports that it makes on this thread pass unremarked."""
        if (thread := get_ident()) in self._busy:
            return function(*arguments)
        self._busy.add(thread)
        try:
            return function(*arguments)
        finally:
            self._busy.discard(thread)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] not in self._packages or get_ident() in self._busy:
            return None
        # Up to Python 3.11 a finder may have only `find_module`, as that of an old `six` does.
        finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
        specs = (finder.find_spec(name, path, target) for finder in finders)
        spec: ModuleSpec | None = self.unwatched(next, filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            loader: Any = _WatchingLoader(self, spec)
            spec.loader = loader
        return spec


class _WatchingLoader:
    def __init__(self, finder: ImportWatcher, spec: ModuleSpec) -> None:
        self._finder, self._spec = finder, spec
        self._loader: Any = spec.loader
        self._importer: int | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        module: ModuleType | None = self._loader.create_module(spec)
        if module is None and self._finder.others_wait:
            module = type(sys)(spec.name)
            self._importer = get_ident()
            vars(module)["__getattr__"] = self._wait_for
        return module

    def _wait_for(self, name: str) -> Any:
        if get_ident() != self._importer:
            __import__(self._spec.name)
            if name in (names := vars(sys.modules[self._spec.name])):
                return names[name]
        raise AttributeError(f"module {self._spec.name!r} has no attribute {name!r}")

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        try:
            self._finder.unwatched(self._loader.exec_module, module)
        finally:
            if vars(module).get("__getattr__") == self._wait_for:
                del vars(module)["__getattr__"]
        self._finder.unwatched(self._finder.callback)
