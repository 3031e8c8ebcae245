"""Reads YAML and JSON files, keeping the line of each entry. Nothing in them is run."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from deadlockguard._cli.check.subject import BadTarget
from deadlockguard._model.topology import Place

_MOST_BYTES = 8 * 2**20
_MOST_ENTRIES = 1_000_000
_STRING = r'"(?:[^"\\\n]|\\.)*"?'  # An unclosed one is left for the parser to refuse.
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*[\]}}])")
_JSON_TOKEN = re.compile(rf"{_STRING}|[{{}}\n]")


class Entries(dict[Any, Any]):
    """A mapping that knows where it starts and, in YAML, where each of its keys stands."""

    def __init__(self, place: Place) -> None:
        super().__init__()
        self.place = place
        self.key_lines: dict[Any, int] = {}

    def place_of(self, key: object) -> Place:
        return self.place._replace(line=self.key_lines.get(key, self.place.line))

    def fault(self, key: object, message: str) -> BadTarget:
        file, line = self.place_of(key)
        return BadTarget(f"{file}:{line}: {message}")

    def typed(self, key: object, kind: type | tuple[type, ...], wanted: str) -> Any:
        """Return the value at `key`, or None. Refuse a value of another kind."""
        value = self.get(key)
        if value is not None and not isinstance(value, kind):
            raise self.fault(key, f"{key} must be {wanted}.")
        return value

    def section(self, key: object) -> "Entries":
        found: Entries | None = self.typed(key, Entries, "a mapping")
        return Entries(self.place_of(key)) if found is None else found


def load(path: Path) -> Any:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise BadTarget(
                f"{path}: the file is larger than the limit of {_MOST_BYTES >> 20} MiB."
            )
        data = path.read_bytes()
        if path.suffix.lower() in (".yaml", ".yml"):
            return _load_yaml(data, str(path))
        return _load_json(data.decode(json.detect_encoding(data)), str(path))
    except OSError as error:
        raise BadTarget(f"{path}: {error.strerror}.") from error
    except json.JSONDecodeError as error:
        raise BadTarget(f"{path}:{error.lineno}: not valid JSON: {error.msg}.") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        template = " It looks like a template: check the file made from it." * (b"{%" in data)
        raise BadTarget(f"{path}:{line}: not valid YAML: {error.problem}.{template}") from error
    except (UnicodeDecodeError, yaml.reader.ReaderError) as error:
        raise BadTarget(f"{path}: not valid text ({error.reason}). Save it as UTF-8.") from error
    except RecursionError as error:
        raise BadTarget(f"{path}: nested too deeply.") from error
    except ValueError as error:  # A date or a number is out of range.
        raise BadTarget(f"{path}: {error}.") from error


def load_mapping(path: Path) -> Entries:
    content = load(path)
    if not isinstance(content, Entries):
        raise BadTarget(f"{path}: {'the file is empty' if content is None else 'not a mapping'}.")
    return content


def _load_yaml(data: bytes, file: str) -> Any:
    class Loader(yaml.SafeLoader):
        entries = 0

        def flatten_mapping(self, node: yaml.MappingNode) -> None:
            super().flatten_mapping(node)
            self.entries += len(node.value)  # Merge keys can multiply a small file.
            if self.entries > _MOST_ENTRIES:
                raise BadTarget(f"{file}: more than the limit of {_MOST_ENTRIES:,} entries.")

    def construct(loader: Loader, node: Any) -> Entries:
        entries = Entries(Place(file, node.start_mark.line + 1))
        entries.update(loader.construct_mapping(node, deep=True))
        entries.key_lines = {
            loader.construct_object(k): k.start_mark.line + 1 for k, _ in node.value
        }
        return entries

    Loader.add_constructor("tag:yaml.org,2002:map", construct)
    return yaml.load(data, Loader)


def _load_json(text: str, file: str) -> Any:
    """Comments and trailing commas are allowed, as in CrewAI's JSONC."""
    text = _COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)
    text = _TRAILING_COMMA.sub(r"\1", text)
    lines = iter(_object_lines(text))

    def construct(pairs: list[tuple[str, Any]]) -> Entries:
        entries = Entries(Place(file, next(lines)))
        entries.update(pairs)
        return entries

    return json.loads(text, object_pairs_hook=construct) if text.strip() else None


def _object_lines(text: str) -> list[int]:
    """Return the first line of each object, in the order in which they close."""
    line, opened, closed = 1, [], []
    for token in _JSON_TOKEN.findall(text):
        if token == "\n":
            line += 1
        elif token == "{":
            opened.append(line)
        elif token == "}" and opened:
            closed.append(opened.pop())
    return closed
