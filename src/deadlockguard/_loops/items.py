"""Tells the next item of a batch from another wording of a search that found nothing.

Forty names that are on no sanctions list give the same results as forty attempts to find one
document, so only the arguments can tell them apart. An agent that is stuck goes back to the words
that it has tried, and one that works through a batch brings a new name or id each time.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from deadlockguard._loops.results import words_of
from deadlockguard._model.messages import parsed

_LONGEST = 500  # Only this many characters of an argument are read.
_DEEPEST, _MOST = 4, 20  # Arguments are read to this depth, and this many items of each list.

_is_item_parameter = re.compile(
    r"(?:^|_|(?<=[a-z])(?=[A-Z]))"
    r"(?i:id|uuid|key|name|email|phone|sku|isbn|iban|number|address|domain|ip)(?i:e?s)?$"
).search
_is_identifier = re.compile(r"(?=\S*(?:\d{3}|\w@\w))\S+").fullmatch
_selects_by_key = re.compile(r"\bwhere\s+\S+\s*=", re.IGNORECASE).search
_proper_nouns = re.compile(r"\b[A-Z][a-z]+\b").findall


class Items:
    """The arguments of an agent's calls that brought nothing."""

    def __init__(self, repeats: Callable[[Hashable], bool]) -> None:
        #: This remembers a value, and returns whether it was known.
        self._repeats = repeats

    def is_named(self, tool: str, arguments: Any) -> bool:
        """Tell whether a parameter such as `customer_id` has a value that it has not had."""
        return any(_names_item(name, value) for name, value in self._changed(tool, arguments))

    def is_new(self, tool: str, arguments: Any) -> bool:
        """Tell whether a call that was never made asks about something else than the others."""
        verdicts = [
            _names_item(name, value) or self._is_new_subject(tool, value)
            for name, value in self._changed(tool, arguments)
        ]
        # Known values in a new combination are one item looked up in several places.
        return any(verdicts) or not verdicts

    def _changed(self, tool: str, arguments: Any) -> list[tuple[str, Any]]:
        named = _leaves("", parsed(arguments))
        return [(n, value) for n, value in named if not self._repeats(hash((tool, n, str(value))))]

    def _is_new_subject(self, tool: str, value: Any) -> bool:
        if not isinstance(value, str):  # A number that is no id is a page, a limit or the like.
            return False
        query = value[:_LONGEST]
        words = words_of(query.lower().replace("_", " "))
        new = {word for word in words if not self._repeats(hash((tool, word)))}
        has_new_name = any(noun.lower() in new for noun in _proper_nouns(query))
        return bool(new == words or has_new_name or _is_identifier(query) or _selects_by_key(query))


def _leaves(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield each value with the name of its parameter, as in `{"filter": {"ids": [7]}}`."""
    if isinstance(value, dict) and depth < _DEEPEST:
        for key, inner in value.items():
            yield from _leaves(str(key), inner, depth + 1)
    elif isinstance(value, list | tuple) and depth < _DEEPEST:
        for inner in value[:_MOST]:
            yield from _leaves(name, inner, depth + 1)
    else:
        yield name, value


def _names_item(parameter: str, value: Any) -> bool:
    """A name with a wildcard in it is a search."""
    return bool(_is_item_parameter(parameter)) and "*" not in str(value)
