"""Tells whether a call takes up the next item of a list, which is progress whatever it finds."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Hashable
from functools import cached_property

from deadlockguard._loops import stamps

_RESULTS_KEPT = 8  # This many recent results are searched for the items of a batch.
_SHORTEST_RESULT = 40
_FEWEST_ITEMS = 10  # A shorter batch is over before it could be taken for a loop.
_LONGEST_ITEM = 5  # With more words than this, a piece of text is prose.
# A stuck search also names a listed word now and then, but a batch does so in call after call.
_CALLS_KEPT, _FEWEST_NAMING = 7, 3
_pieces = re.compile(r"""[^\n,;:|"()\[\]]+""").findall


class _Text:
    def __init__(self, text: str) -> None:
        self.text = text

    @cached_property
    def item_words(self) -> set[str]:
        """The words of its short pieces, if it has enough of those to be a list."""
        pieces = map(stamps.words_in, set(_pieces(self.text.lower())))
        items = [words for words in pieces if 0 < len(words) <= _LONGEST_ITEM]
        return set().union(*items) if len(items) >= _FEWEST_ITEMS else set()


def _are_an_item(words: list[str], texts: tuple[_Text, ...]) -> bool:
    """Tell whether the words that a call is the first to use are few, and mostly from a list."""
    if not 0 < len(words) <= _LONGEST_ITEM:
        return False
    listed = [word for word in words if any(word in each.item_words for each in texts)]
    return 2 * len(listed) >= len(words)


class Lists:
    """The task and the recent results of one agent. `repeats` remembers what has been used."""

    def __init__(self, repeats: Callable[[Hashable], bool]) -> None:
        self._repeats, self._task = repeats, _Text("")
        self._results: deque[_Text] = deque(maxlen=_RESULTS_KEPT)
        self._named_one: deque[bool] = deque(maxlen=_CALLS_KEPT)

    def set_task(self, text: str) -> None:
        self._task = _Text(text)

    def add_result(self, text: str) -> None:
        if len(text) >= _SHORTEST_RESULT:
            self._results.append(_Text(text))

    def takes_up_item(self, values: list[str]) -> bool:
        """An item may be a whole argument, or stand within a query, a path or a statement."""
        texts = self._task, *self._results
        words = self._unused("word", stamps.words_in(" ".join(values).lower()))
        self._named_one.append(_are_an_item(words, texts))
        if any(value in each.text for value in self._unused("item", values) for each in texts):
            return True
        return self._named_one[-1] and sum(self._named_one) >= _FEWEST_NAMING

    def _unused(self, kind: str, texts: list[str]) -> list[str]:
        return [text for text in texts if len(text) > 2 and not self._repeats((kind, hash(text)))]
