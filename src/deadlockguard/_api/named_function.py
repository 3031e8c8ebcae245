"""A function that a setting names as "module:function".

It is imported only when it is needed. Settings are read while the program is still importing its
own modules, or in `deadlockguard run` before the program exists, and importing one there would run
the user's code out of order or twice. A misspelling is found early all the same, from the source.
"""

from __future__ import annotations

import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Sequence
from functools import reduce
from importlib.machinery import PathFinder, SourceFileLoader
from typing import Any, cast

from deadlockguard.errors import GuardError


class NamedFunction:
    """Calls the function `name` of `module`, which is looked for in `folders` as a last resort."""

    def __init__(self, module: str, name: str, folders: Sequence[str]) -> None:
        self._module, self._name = module, name
        self._folder = _folder_of(module, name, [*sys.path, *folders])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._load()(*args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """A fallback is given only the arguments for which it has parameters."""
        return inspect.signature(self._load())

    def _load(self) -> Callable[..., Any]:
        try:
            module = sys.modules.get(self._module) or self._import()
            return cast(Callable[..., Any], reduce(getattr, self._name.split("."), module))
        except (ImportError, AttributeError) as error:
            raise GuardError(f"The function {self!r} cannot be loaded: {error}") from error

    def _import(self) -> object:
        main = sys.modules["__main__"]
        script = os.path.basename(getattr(main, "__file__", ""))
        if getattr(main.__spec__, "name", script.removesuffix(".py")) == self._module:
            return main  # Importing the script under its own name would run it again.
        if self._folder is not None and self._folder not in sys.path:
            sys.path.append(self._folder)
        return importlib.import_module(self._module)

    def __repr__(self) -> str:
        return repr(f"{self._module}:{self._name}")


def _folder_of(module: str, name: str, folders: Sequence[str]) -> str | None:
    """The folder from which `module` is imported. Raises if it, or `name` in it, does not exist."""
    for folder in folders:
        if (source := _source_in(folder, module)) is not None:
            first = re.escape(name.partition(".")[0])
            if source and not re.search(rf"\b{first}\b|import \*|def __getattr__", source):
                raise ValueError(f"the module {module} has no {name}.")
            return folder
    top = module.partition(".")[0]
    others = (finder for finder in sys.meta_path if finder is not PathFinder)
    if module in sys.modules or any(finder.find_spec(top, None) for finder in others):
        return None  # It is built in, or installed in a way that has no folder.
    raise ValueError(f"there is no module {module} in the project, or on PYTHONPATH.")


def _source_in(folder: str, module: str) -> str | None:
    """The text of `module`, which is empty if it is not Python. None if it is not in `folder`."""
    *packages, last = module.split(".")
    spec = PathFinder.find_spec(last, [os.path.join(folder, *packages)])
    if spec is None or spec.origin is None:
        return None
    return (spec.loader.get_source(last) or "") if isinstance(spec.loader, SourceFileLoader) else ""
