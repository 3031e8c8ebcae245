"""One turn of a conversation, reduced to what the detectors compare."""

from __future__ import annotations

import re
import string
from dataclasses import dataclass
from itertools import pairwise

from deadlockguard._loops import stamps
from deadlockguard._loops.embeddings import Vector

#: A longer turn than this is a document. Any two documents on one subject share most of
#: their words and embed alike, so they are compared by their pairs of words instead.
LONG = 2000
_EDGE = 400  # A document's stamps and counters are looked for this near its ends.
_PAIRED = 120  # Pairs are kept of this many words at each end of a document.

_PUNCTUATION = string.punctuation.replace("_", "").encode()
_TO_SPACES = bytes.maketrans(_PUNCTUATION, b" " * len(_PUNCTUATION))
_OTHER_PUNCTUATION = re.compile("[\u00a0-\u00bf\u2000-\u206f\u3000-\u303f\uff01-\uff0f]")
_COMMON = frozenset(
    b"a an the and or but if of to in on at by for with from as is are was were be been it its "
    b"this that these those i you we they he she me my your our their will would can could should "
    b"do does did have has had not no so then there here please s t ll m d re ve".split()
)
_REFUSAL = re.compile(
    r"\b(?:error(?!s?\"?: ?(?:null|none|false|0))|failed|failure|no results?|invalid|denied|unable"
    r"|not (?:found|available|able|possible)|(?:could|can) ?(?:n't|not)|can't|do(?:n't| not) have"
    r"|unfortunately|sorry|apologi[sz]e)\b"
)
has_digit = re.compile(rb"[0-9]").search


@dataclass(slots=True, eq=False)
class Turn:
    #: This is its place in the conversation, from 1.
    number: int
    agent: str
    #: This start of the text is embedded and quoted.
    opening: str
    #: Likeness is measured on these, which are its words or a document's pairs of words.
    terms: set[bytes]
    is_document: bool
    is_call: bool
    refuses: bool
    vector: Vector | None = None


def read_turn(number: int, agent: str, text: str) -> tuple[Turn, set[bytes]]:
    """Return the turn, and its words, which are too many to keep."""
    is_document = len(text) > LONG
    if is_document:
        text = _bare(text[:_EDGE]) + text[_EDGE:-_EDGE] + _bare(text[-_EDGE:])
    else:
        text = _bare(text).strip()
    spelled = text.lower()
    if not spelled.isascii():
        spelled = _OTHER_PUNCTUATION.sub(" ", spelled.replace("’", "'"))
    in_order = spelled.encode(errors="replace").translate(_TO_SPACES).split()
    words = set(in_order)
    if not words <= _COMMON:
        words -= _COMMON
    turn = Turn(
        number,
        agent,
        text[:600],
        _pairs(in_order) if is_document else words,
        is_document,
        is_call=text.endswith((")", "}", "]")),
        refuses=_REFUSAL.search(spelled, 0, 200) is not None,
    )
    return turn, words


def jaccard(one: set[bytes], other: set[bytes]) -> float:
    shared = len(one & other)
    return shared / (len(one) + len(other) - shared) if one or other else 1.0


def _bare(text: str) -> str:
    return stamps.without_counters(stamps.without_stamps(text))


def _pairs(words: list[bytes]) -> set[bytes]:
    ends = words if len(words) <= 2 * _PAIRED else words[:_PAIRED] + words[-_PAIRED:]
    return set(map(b" ".join, pairwise(ends)))
