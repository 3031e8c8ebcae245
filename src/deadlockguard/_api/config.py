"""Reads and checks `[tool.deadlockguard]`, the settings of `dg.install` and `deadlockguard run`.

A table here is plain data, so that `run` can hand it to its command in an environment variable.
`run` is paid for at every start-up, so each check imports what it needs only when it has a value
to check, and none imports the user's code.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from deadlockguard._model.text import printable
from deadlockguard.errors import GuardError

TYPE_CHECKING = False  # Importing it from `typing` would take a tenth of what `run` may add.
if TYPE_CHECKING:
    from typing import Any

    from deadlockguard._model.policy import Policy

    Table = dict[str, Any]

MODE_VARIABLE = "DEADLOCKGUARD_MODE"
STORE_VARIABLE = "DEADLOCKGUARD_STORE"
#: `deadlockguard run` puts its table and its folders here, as JSON.
RUN_VARIABLE = "DEADLOCKGUARD_RUN"
#: `deadlockguard run` warns unless some process touches the file that is named here.
TOUCH_VARIABLE = "DEADLOCKGUARD_RUN_FILE"

_FLAGS = ("acyclic", "degrade", "semantic")
_WIDE_KEYS = ("per", "run_timeout", "max_steps", "on_incident", "allow", *_FLAGS, "store")


class ConfigError(GuardError, ValueError):
    """A setting is misspelt, or its value is not valid."""


def is_off() -> bool:
    """Whether the environment turns everything off. A mode that does not exist is an error."""
    if not (mode := os.environ.get(MODE_VARIABLE, "").strip().lower()):
        return False
    from deadlockguard._model.policy import checked_mode

    with located("The environment"):
        return bool(checked_mode(MODE_VARIABLE, mode) == "off")


def read_project(places: Sequence[str] = ()) -> tuple[Table, list[str]]:
    """The checked table of the nearest pyproject.toml, and the folders of the project's modules.

    `places` are further folders that may hold the modules which the table names.
    """
    folders = [*places, os.getcwd()]
    if (path := _nearest_file()) is None:
        return {}, folders
    root = os.path.dirname(path)
    folders += [root, os.path.join(root, "src")]
    with located(path):
        table = _table_in(path)
    with located(f"{path}, [tool.deadlockguard]"):
        keywords(table, folders)
    if os.environ.get(STORE_VARIABLE):
        table.pop("store", None)
    elif "store" in table:
        table["store"] = os.path.join(root, os.path.expanduser(table["store"]))
    return table, folders


def _nearest_file() -> str | None:
    folder = os.getcwd()
    while not os.path.isfile(path := os.path.join(folder, "pyproject.toml")):
        if folder == (folder := os.path.dirname(folder)):
            return None
    return path


def _table_in(path: str) -> Table:
    with open(path, encoding="utf-8-sig") as file:
        text = file.read()
    if "deadlock" not in text.lower():  # Parsing is a sixth of what `run` adds to a start-up.
        return {}
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    document = tomllib.loads(text)
    tools = _table("tool", document.get("tool", {}))
    for prefix, names in (("", document), ("tool.", tools), ("tools.", document.get("tools", ()))):
        for name in names:
            is_ours = "".join(filter(str.isalpha, str(name))).lower() == "deadlockguard"
            if is_ours and prefix + name != "tool.deadlockguard":
                raise ValueError(f"[{prefix}{name}] is not read. Write [tool.deadlockguard].")
    return _table("tool.deadlockguard", tools.get("deadlockguard", {}))


@contextmanager
def located(where: str) -> Iterator[None]:
    """Say where the setting stands that a check has refused."""
    try:
        yield
    except (TypeError, ValueError, OSError) as error:
        raise ConfigError(printable(f"{where}: {error}")) from None


def keywords(table: Mapping[str, Any], folders: Sequence[str]) -> dict[str, Any]:
    """Check a table, and turn it into the keywords of `dg.install`."""
    if not table:
        return {}
    from deadlockguard._model.policy import PolicyFields, reject_unknown

    reject_unknown(table, [*PolicyFields.__annotations__, *_WIDE_KEYS])
    wide = {key: _wide_value(key, table[key], folders) for key in table if key in _WIDE_KEYS}
    return wide | vars(_policy({k: v for k, v in table.items() if k not in wide}, folders))


def _wide_value(key: str, value: Any, folders: Sequence[str]) -> Any:
    from deadlockguard._model.durations import seconds
    from deadlockguard._model.policy import whole_number

    if key == "per":
        return {name: _own_policy(name, own, folders) for name, own in _table(key, value).items()}
    if key == "run_timeout":
        return seconds(key, _nullable(value))
    if key == "max_steps":
        return whole_number(key, _nullable(value), least=1, optional=True)
    if key == "on_incident":
        return _function(key, value, folders, '"module:function"')
    if key == "allow" and isinstance(value, str | list):
        from deadlockguard._static.rules import allowed_rules

        return allowed_rules(value)
    if (key in _FLAGS and isinstance(value, bool)) or (key == "store" and _is_text(value)):
        return value
    valid = {"store": "the path of a file", "allow": "a list of rules"}.get(key, "true or false")
    raise TypeError(f"{key}={value!r} is not valid: give {valid}.")


def _own_policy(name: str, own: object, folders: Sequence[str]) -> Policy:
    fields = _table(f"per.{name}", own)
    hint = ""
    if any(isinstance(v, dict) and k not in ("person", "prices") for k, v in fields.items()):
        hint = ' (a name with a dot needs quotes, as in per."gpt-4.1")'
    with located(f"per.{name}{hint}"):
        return _policy(fields, folders)


def _policy(table: Mapping[str, Any], folders: Sequence[str]) -> Policy:
    from deadlockguard._model.policy import SKIP, Person, Policy, reject_unknown

    fields = {key: _nullable(value) for key, value in table.items()}
    if (fallback := fields.get("fallback")) == "skip":
        fields["fallback"] = SKIP
    elif fallback is not None:
        fields["fallback"] = _function("fallback", fallback, folders, '"skip" or "module:function"')
    if "person" in fields:
        reject_unknown(_table("person", fields["person"]), ["name", "needs", "default"])
        fields["person"] = Person(**fields["person"])
    return Policy(**fields)


def _function(key: str, value: Any, folders: Sequence[str], valid: str) -> object:
    from deadlockguard._api.named_function import NamedFunction

    module, _, name = value.partition(":") if _is_text(value) else ("", "", "")
    if not all(part.isidentifier() for part in f"{module}.{name}".split(".")):
        raise ValueError(f"{key}={value!r} is not valid: give {valid}.")
    with located(f"{key}={value!r} is not valid"):
        return NamedFunction(module, name, folders)


def _table(key: str, value: object) -> Table:
    if isinstance(value, dict):
        return value
    raise TypeError(f"{key}={value!r} is not valid: give a table.")


def _nullable(value: Any) -> Any:
    """TOML has no null, so the word "none" lifts a limit."""
    return None if value in ("none", "None") else value


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value)
