"""Reads the result of a tool call: whether it failed, is empty or is pending, and what it says.

Everything here works on text, because a recording has nothing else and a model sees nothing else.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import Literal

Outcome = Literal["failure", "empty", "pending", "success"]

_OPENING = 400  # A result says how it went within this many characters.
_BRIEF = 600  # A result that only gives a status has at most this many characters.
_ACKNOWLEDGEMENT = 200  # In a result this short, the id of a request may be the answer itself.
_LOGGED = 10  # A result that tells of this many failures is a log or a report of them.

# JSON is often nested in JSON, so any number of backslashes may stand before a quote.
_IS = r"""[\\"']*\s*[:=]\s*[\\"']*"""
_NO_FAILURE = re.compile(
    rf"(?:errors?|fail\w*|exceptions?|invalid){_IS}(?:(?:null|none|false|0)\b|\[\]|\{{\}}|[,}}])"
    r"|\b(?:no|0|zero|without) (?:\w+ )?(?:errors?|fail\w+|exceptions?|invalid)"
)
_FAILURE = re.compile(
    r"error\b|exception\b|\b(?:traceback|fail(?:ed|ure)|fatal|invalid|denied|forbidden|refused"
    r"|unauthori[sz]ed|unavailable|unable to|timed out|rate.limit|too many requests|cannot|can't"
    r"|could ?n[o']t|not (?:found|allowed|permitted|supported|a valid)|no such|does ?n[o']t exist)"
    r"|^usage:"
    rf"|\b(?:success|ok){_IS}false|\b(?:exit|return)[ _]?(?:code|status)\W{{1,4}}[1-9]"
)
_FINDS = r"(?:results?|match(?:es)?|hits|items|documents|docs|rows|records|entries|files|data)"
# To find none of these is a check that has passed, and no fruitless search.
_FAULTS = "issue|problem|error|warning|violation|vulnerabilit|threat|conflict|duplicate"
_EMPTY = re.compile(
    rf"^\W*\[\s*\]\W*$|\b{_FINDS}{_IS}\[\s*\]|\b(?:no|0) (?:\w+ ){{0,3}}{_FINDS}\b"
    rf"|\bno (?:(?!{_FAULTS})\w+ ){{1,3}}found|\bnothing (?:was )?found|\bfound nothing"
)
# These words have other uses, as in "running shoes", so they count only where a status stands.
_BUSY = "(?:running|processing|waiting|working|provisioning|building|deploying|starting|scheduled)"
_PENDING = re.compile(
    r"\b(?:pending|queued|in.(?:progress|queue)|not.(?:yet|ready|done|finished|completed?))\b"
    rf"|(?:^|[:=]|\b(?:is|are|still|currently))\W*{_BUSY}\b|\b{_BUSY}\W*(?:$|\d)"
    rf"|\byet(?:$|[^\w ])|\b(?:check back|please wait)"
    rf"|\b(?:done|ready|finished|completed?){_IS}false"
)
_DONE = re.compile(r"\b(?:successfully|saved|stored|created|updated|deleted|sent|accepted)\b")
_SHARE_DONE = re.compile(rf"\d+ ?%|\d+ ?(?:/|of) ?\d+|(?:progress|percent)\w*{_IS}[\d.]+")
_NOISE = re.compile(
    r"\b0x[0-9a-f]{6,}"
    r"|\b\d[\d.]* ?(?:[mµnu]?s|secs?|(?:milli)?seconds?)\b"
    r"|(?:time|took|elapsed|duration|latency|score|similarity|relevance|distance)(?:_\w{1,7})?"
    rf"(?:{_IS}| )-?\d+(?:\.\d+)?(?:e-?\d+)?(?![\d:-])"
)
_QUERY = re.compile(r"""(?:query|"q"|results for)[\\"':= ]+([^\\"'\n]+?):?(?=[\\"'\n])""")
_TRACING_ID = re.compile(rf"(?:request|trace|span|correlation)[ _-]?id{_IS}[\w-]+")
_ITEM_ENDS = re.compile(r"\\+n|[\n,;{}\[\]]")
_RANK = re.compile(r"^\s*\d+[.)] ", re.MULTILINE)
_has_word = re.compile(r"[^\W\d]").search
_tokens = re.compile(r"\w+").findall
_ID = re.compile(r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|\b[0-9a-f]{8,}\b")


def outcome_of(text: str, arguments: Iterable[str]) -> Outcome:
    """Classify a result that is in lower case, without the arguments that it echoes."""
    for argument in arguments:
        if len(argument) > 3:
            text = text.replace(argument.lower(), "")
    is_brief = len(text) <= _BRIEF
    if says_failure(text):
        return "failure"
    if is_brief and says_pending(text):
        return "pending"
    return "empty" if is_brief and _EMPTY.search(text) else "success"


def says_failure(text: str) -> bool:
    if not _FAILURE.search(_NO_FAILURE.sub("", text[:_OPENING])):
        return False
    return len(_FAILURE.findall(text, 0, 10 * _OPENING)) < _LOGGED


def says_pending(text: str) -> bool:
    return _PENDING.search(text) is not None


def says_done(text: str) -> bool:
    return len(text) <= _BRIEF and _DONE.search(text) is not None


def stage_of(text: str) -> int:
    """Hash how far a pending job has got, without the time that it has taken."""
    return hash((frozenset(words_of(text)), *_SHARE_DONE.findall(text)))


def content_of(text: str, arguments: Collection[str] = ()) -> int:
    """Hash a successful result, without its timings, scores, addresses, order or echoed query."""
    queries = {argument.lower() for argument in arguments}
    text = _QUERY.sub(lambda echo: "" if echo[1] in queries else echo[0], text)
    text = _RANK.sub("", _NOISE.sub("", text))
    if len(text) > _ACKNOWLEDGEMENT:
        text = _TRACING_ID.sub("", text)
    items = [item.strip() for item in _ITEM_ENDS.split(text)]
    # The order of bare numbers and signs is their meaning, as on a board or in a vector.
    in_order = tuple(item for item in items if not _has_word(item))
    return hash((sum(hash(item) for item in items if _has_word(item)), in_order))


def words_of(text: str) -> set[str]:
    """Return the words of a text in lower case, without its numbers and ids."""
    return {token for token in set(_tokens(_ID.sub("", text))) if token.replace("_", "").isalpha()}
