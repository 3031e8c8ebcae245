"""Finds what changes from lap to lap without being progress: stamps and round counters.

A stamp is a generated id or a clock reading. Laps that differ only by stamps are identical. Laps
that differ only by a round counter are suspect. Whatever is in doubt is data, because mistaking
data for a stamp would stop a healthy run.
"""

from __future__ import annotations

import re
import time
from datetime import datetime
from functools import lru_cache
from typing import Literal

Role = Literal["data", "stamp", "id", "time", "counter"]

_TRACING = "request|req|trace|span|run|call|correlation|completion|response"
_CLOCK = "timestamp|ts|time|now|created|updated|elapsed|duration|latency"
_COUNTING = "round|attempt|try|retry|iteration|iter|turn|lap|loop|cycle"
_COUNTED = "count|counter|tries|retries|call|step|revision"  # These count in a field's name.
_UUID = r"[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}"
_MOMENT = r"(?:\d{4}-\d\d-\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
_IS = r"""["']?\s?[:=#]?\s?["']?"""

_TIME = re.compile(rf"(?<!\d){_MOMENT}|\b[12]\d{{9}}\.\d+")
_STAMP = re.compile(
    rf"{_TIME.pattern}"
    rf"|\b(?:{_TRACING})[ _-]?id{_IS}[\w-]+"
    rf"|(?:\b(?:{_TRACING}|ref|reference)|(?<!\w)(?<!\w )id){_IS}{_UUID}"
    rf"|(?:\b(?:{_CLOCK})|_at){_IS}[12]\d{{9,18}}(?:\.\d+)?",
    re.IGNORECASE,
)
_COUNTER = re.compile(
    rf"\b(?:{_COUNTING}|tries|retries|count)s?(?: number| no\.)?{_IS}\d+"
    rf"|\b\d+(?:st|nd|rd|th) (?:{_COUNTING}|time)\b"
    r"|^\W?step \d+",  # Only as a heading is this a counter, and not the work that was done.
    re.IGNORECASE,
)
# This is much faster than the two above, and matches wherever either of them does.
_may_match = re.compile(
    rf":\d\d:|\d{{10}}|id|ref|tries|count|time|step|{_TRACING}|{_COUNTING}"
).search
_ROLES: list[tuple[Role, re.Pattern[str]]] = [
    ("stamp", re.compile(rf"(?:tool_|tool_use_|(?:\w*_)?(?:{_TRACING})_?)id|remaining_steps")),
    ("stamp", re.compile(r"token_usage|usage_metrics|usage_metadata|response_metadata")),
    ("id", re.compile(r"id|uuid|message_id")),
    ("time", re.compile(rf"(?:{_CLOCK})(?:_m?s)?|\w+_at|\w*timestamp")),
    ("counter", re.compile(rf"[in]|(?:\w*_)?(?:{_COUNTING}|{_COUNTED})s?")),
]
_is_uuid = re.compile(_UUID, re.IGNORECASE).fullmatch
_is_moment = re.compile(_MOMENT).fullmatch
words_in = re.compile(r"\w+").findall
_has_digit = re.compile(r"[0-9]").search

_SHORT = 256
_REMEMBERED = 8192
# These caches are keyed by hash, so no text is kept, and an unchanged one costs nothing to read.
_texts: dict[int, tuple[int, int]] = {}
_outlines: set[int] = set()


@lru_cache(maxsize=2048)
def role_of(key: str) -> Role:
    """Return what the name of a field says about its value."""
    key = key.lower()
    return next((role for role, pattern in _ROLES if pattern.fullmatch(key)), "data")


def is_stamp(role: Role, value: object) -> bool:
    """Tell whether a field with other fields beside it is only a stamp."""
    if role == "id":
        return _is_uuid(str(value)) is not None
    if role == "time":
        if isinstance(value, str):
            return _is_moment(value) is not None
        return isinstance(value, float | datetime) or (isinstance(value, int) and value > 10**9)
    return role == "stamp"


def is_now(value: float | datetime) -> bool:
    """Tell whether the value was read off the clock, whatever it is called."""
    if isinstance(value, datetime):
        return abs((datetime.now(value.tzinfo) - value).total_seconds()) < 60
    return abs(time.time() - value) < 60


def without_times(text: str) -> str:
    return _TIME.sub("", text)


def without_stamps(text: str) -> str:
    return _STAMP.sub("", text) if _has_digit(text) else text


def without_counters(text: str) -> str:
    return _COUNTER.sub("", text) if _has_digit(text) else text


def read_text(text: str, *, keep_ids: bool = False) -> tuple[int, int]:
    """Hash the words of a text without its stamps, and its round counters, which are 0 if none."""
    key = hash(text) + keep_ids
    known = _texts.get(key)
    if known is None:
        if len(_texts) >= _REMEMBERED:
            _texts.clear()
            _outlines.clear()
        known = _texts[key] = _split(text, keep_ids) if _may_be_stamped(text) else (hash(text), 0)
    return known


def _may_be_stamped(text: str) -> bool:
    if len(text) <= _SHORT:
        return bool(_has_digit(text) and _may_match(text.lower()))
    # Searching a long text is slow, so wait until another differs from it only in digits.
    outline = hash(text.encode(errors="replace").translate(None, b"0123456789abcdef."))
    seen = outline in _outlines
    _outlines.add(outline)
    return seen


def _split(text: str, keep_ids: bool) -> tuple[int, int]:
    if _is_moment(text) and not _reads_now(text):
        return hash(text), 0  # A time other than the present one is a cursor or a slot.
    text = without_times(text) if keep_ids else without_stamps(text)
    words = without_counters(text)
    return hash(words), 0 if len(words) == len(text) else hash(text)


def _reads_now(moment: str) -> bool:
    try:
        return is_now(datetime.fromisoformat(moment))
    except ValueError:
        return False
