"""The rule for loops: a lap is stale when its calls bring no news.

Live runs and `scan` share this module, so it knows nothing of activities, clocks or frameworks.
`CallMemory` judges each lap against the earlier ones, and `StaleCount` adds the judgements up.

It guarantees that memory is bounded, that whatever has been forgotten counts as news, and that
no argument or result appears in a judgement.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from deadlockguard._loops import results, stamps
from deadlockguard._loops.batches import Lists
from deadlockguard._model.messages import as_text, parsed

#: A suspect lap has news that may mean nothing, such as a fresh id. It is never proof of a loop.
Kind = Literal["progress", "polling", "suspect", "stale"]

#: A loop is named when it has had this many laps, the first one included.
NAMED_AT = 12
#: An agent that ends in the middle of a loop has not recovered from it, so fewer laps are enough.
NAMED_AT_END = 8

SAME_ERROR = "got the same error"
SAME_RESULT = "got the same result"
NOTHING = "got nothing"
LITTLE_NEW = "got almost the same result"

_SUBSTANTIAL = 16  # A text with this many distinct words is more than an acknowledgement.
_REWORDED = 0.05  # Saying the same thing again may bring this share of new words.
_LONGEST = 20_000  # Only this many characters at each end of a result are searched.
_TOOLS_NAMED = 3

# A tool that writes or checks something may rightly give every item the same answer.
_ACTS = re.compile(
    "add|append|apply|approve|archive|assign|cancel|close|copy|create|delete|drop|edit|emit|index"
    "|ingest|insert|label|log|mark|move|notify|patch|post|process|publish|push|put|record|remove"
    "|rename|reply|save|send|set|store|submit|tag|update|upload|upsert|write"
    "|audit|check|classify|lint|moderate|scan|validate|verify",
    re.IGNORECASE,
)
_SEARCHES = re.compile("find|grep|lookup|retrieve|retriever|search", re.IGNORECASE)
_WRITING_STATEMENT = re.compile(
    r"\b(?:insert into|delete from|update \S+\s+set|(?:create|alter|drop) (?:table|index|view))\b",
    re.IGNORECASE,
)
_WAITS = re.compile("a?wait(?:ing)?|pause|poll(?:ing|er)?|sleep", re.IGNORECASE)
_name_parts = re.compile(r"[A-Z]?[a-z]+|[A-Z]+").findall


@dataclass(frozen=True, slots=True)
class Call:
    """One tool call. The arguments and the result are text, or anything that JSON can hold."""

    name: str
    arguments: Any
    result: Any
    #: The caller knows that it failed. Otherwise the text of the result decides.
    failed: bool = False
    #: The tool was seen asleep.
    slept: bool = False


@dataclass(frozen=True, slots=True)
class Judgement:
    kind: Kind
    #: This holds the tool and the cause of each call without news, such as `SAME_ERROR`.
    causes: tuple[tuple[str, str], ...] = ()


PROGRESS, POLLING = Judgement("progress"), Judgement("polling")


class RecentSet:
    """A set that forgets what has not been met for a long time."""

    __slots__ = ("_capacity", "_newer", "_older")

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._newer: set[Hashable] = set()
        self._older: set[Hashable] = set()

    def repeats(self, item: Hashable) -> bool:
        """Remember the item, and return whether it was known."""
        if item in self._newer:
            return True
        was_known = item in self._older
        self._newer.add(item)
        if len(self._newer) > self._capacity:
            self._newer, self._older = set(), self._newer
        return was_known

    def count_new(self, items: set[Any]) -> int:
        """Remember the items, and return how many of them were unknown."""
        unmet = items - self._newer
        count = len(unmet - self._older)
        self._newer |= unmet
        if len(self._newer) > self._capacity:
            self._newer, self._older = set(), self._newer
        return count


class CallMemory:
    """What the calls of one agent have brought so far."""

    def __init__(self) -> None:
        self._seen = RecentSet(2_000)
        self._words = RecentSet(20_000)
        self._lists = Lists(RecentSet(20_000).repeats)

    def set_task(self, text: str) -> None:
        """Note what the agent was asked to do, since that may list the items of a batch."""
        self._lists.set_task(text)

    def judge(self, calls: Iterable[Call]) -> Judgement:
        """Judge the calls of one lap, and remember them. News in any of them is progress."""
        judgements = [self._judge(call) for call in calls]
        kinds = {judgement.kind for judgement in judgements}
        if not kinds or "progress" in kinds:
            return PROGRESS
        if "polling" in kinds:
            return POLLING
        causes = sorted(cause for each in judgements for cause in each.causes)
        return Judgement("suspect" if "suspect" in kinds else "stale", tuple(causes))

    def _judge(self, call: Call) -> Judgement:
        whole = as_text(call.result)
        text, middle = _ends_and_middle(whole)
        key = hash((call.name, as_text(call.arguments)))
        is_repeat = self._seen.repeats(key)
        values = _values_of(call.arguments)
        outcome = "failure" if call.failed else results.outcome_of(text, values)
        if outcome == "pending" or (outcome != "failure" and (call.slept or is_wait(call.name))):
            stage = results.stage_of(text) if outcome == "pending" else results.content_of(text)
            was_at_stage = self._seen.repeats((call.name, stage))
            return POLLING if was_at_stage and (is_repeat or is_wait(call.name)) else PROGRESS
        if outcome == "failure" or (outcome == "empty" and not _acts(call)):
            return self._judge_fruitless(call, text, is_repeat, outcome == "failure")
        content = hash((results.content_of(text, values), middle))
        judgement = self._judge_success(call, key, text, content, is_repeat)
        if judgement is PROGRESS:
            self._lists.add_result(whole)
        return judgement

    def _judge_fruitless(self, call: Call, text: str, is_repeat: bool, failed: bool) -> Judgement:
        """A failure is the same one if it differs only in numbers, ids and echoed arguments."""
        values = _values_of(call.arguments)
        asked = results.words_of(" ".join(values).lower())
        words = results.words_of(text)
        forms = {hash(frozenset(words)), hash(frozenset(words - asked))}
        is_listed = not is_repeat and self._lists.takes_up_item(values)
        if self._seen.count_new(forms) == len(forms) or is_listed:
            return PROGRESS
        return Judgement("stale", ((call.name, SAME_ERROR if failed else NOTHING),))

    def _judge_success(
        self, call: Call, key: int, text: str, content: int, is_repeat: bool
    ) -> Judgement:
        words = results.words_of(text)
        new_words = self._words.count_new(words)
        was_answer = self._seen.repeats((key, content))
        was_had = self._seen.repeats(content)
        uncounted, counters = stamps.read_text(as_text(call.arguments), keep_ids=True)
        was_alike = counters and self._seen.repeats((call.name, uncounted, content))
        same = Judgement("stale", ((call.name, SAME_RESULT),))
        if was_answer:
            return same
        if is_repeat:
            is_alike = new_words <= _REWORDED * len(words)
            return Judgement("suspect", ((call.name, LITTLE_NEW),)) if is_alike else PROGRESS
        if was_alike and not _acts(call):
            return Judgement("suspect", same.causes)
        if not was_had or _acts(call) or self._lists.takes_up_item(_values_of(call.arguments)):
            return PROGRESS
        return _judge_known_answer(call.name, text, len(words))


class StaleCount:
    """How long a loop has lasted. A count rises for a lap without news, and falls for any other.

    Both counts start at 1, because the lap that the others repeat is part of the loop.
    """

    def __init__(self) -> None:
        #: These are the laps that prove a loop.
        self.stale = 1
        #: These are the laps that are stale or suspect.
        self.suspect = 1
        self.last: Kind = "progress"
        self._causes: Counter[tuple[str, str]] = Counter()

    def add(self, judgement: Judgement) -> None:
        kind = self.last = judgement.kind
        if kind == "progress" and self.suspect == 1:
            return
        if kind == "polling":  # Whatever an agent does between two polls is part of its wait.
            self.stale = self.suspect = 1
        # Healthy work may make two unchanging calls for each new one, so progress counts double.
        self.stale = max(1, self.stale + {"stale": 1, "progress": -2}.get(kind, -1))
        self.suspect = max(1, self.suspect + (1 if kind in ("stale", "suspect") else -1))
        if self.suspect == 1:
            self._causes.clear()
        elif not self._causes:  # The calls that this lap repeats belong to the loop too.
            self._causes.update(judgement.causes)
        self._causes.update(judgement.causes)
        if len(self._causes) > 100:
            self._causes = Counter(dict(self._causes.most_common(50)))

    @property
    def is_clear(self) -> bool:
        """Tell whether the last lap brought news, and no earlier one is still counted."""
        return self.last == "progress" and self.suspect == 1

    @property
    def ends_in_loop(self) -> bool:
        """Tell whether a run that ended now would have ended in a loop."""
        return self.last == "stale" and self.suspect >= NAMED_AT_END

    @property
    def tools(self) -> list[str]:
        """The tools that the loop mostly calls, the most frequent first."""
        calls: Counter[str] = Counter()
        for (tool, _), count in self._causes.items():
            calls[tool] += count
        most = max(calls.values(), default=0)
        return [tool for tool, count in calls.most_common(_TOOLS_NAMED) if 3 * count >= most]

    @property
    def cause(self) -> str:
        """The usual outcome of those calls, such as `SAME_ERROR`."""
        return self._causes.most_common(1)[0][0][1] if self._causes else ""

    def describe(self, agent: str) -> str:
        """Give the cause, as in "billing_agent called search 12 times and got the same error"."""
        tools = self.tools
        times = sum(count for (tool, _), count in self._causes.items() if tool in tools)
        return f"{agent} called {' and '.join(tools)} {times} times and {self.cause}"


def may_be_refused(call: Call) -> bool:
    """Tell whether a result may be a refusal. To a write, "no results" says that it was done."""
    return not _acts(call) or results.says_failure(as_text(call.result).lower())


def _judge_known_answer(name: str, text: str, words: int) -> Judgement:
    """Judge a new call that succeeds with an answer that an earlier call has had."""
    if _searches(name):
        if text.strip() in ("", "null", "none", "{}"):
            return Judgement("stale", ((name, NOTHING),))
        is_substantial = words >= _SUBSTANTIAL // 2
    elif not text.strip():  # In a shell, a search fails and a write succeeds in the same silence.
        return Judgement("suspect", ((name, NOTHING),))
    else:
        is_substantial = words >= _SUBSTANTIAL and not results.says_done(text)
    return Judgement("stale", ((name, SAME_RESULT),)) if is_substantial else PROGRESS


@lru_cache(maxsize=1024)
def is_wait(name: str) -> bool:
    """Tell whether the name of a tool or step says that it is there to wait."""
    return any(map(_WAITS.fullmatch, _name_parts(name)))


def _searches(name: str) -> bool:
    return any(map(_SEARCHES.fullmatch, _name_parts(name)))


def _acts(call: Call) -> bool:
    """Tell whether a call writes or checks, so that an unchanging answer only acknowledges it."""
    if _searches(call.name):
        return False
    if any(map(_ACTS.fullmatch, _name_parts(call.name)[:2])):
        return True
    return any(map(_WRITING_STATEMENT.search, _values_of(call.arguments)))


def _ends_and_middle(text: str) -> tuple[str, int]:
    """Cut a huge text down to its ends in lower case, and a hash of what lies between them."""
    if len(text) <= 2 * _LONGEST:
        return text.lower(), 0
    return f"{text[:_LONGEST]}\n{text[-_LONGEST:]}".lower(), hash(text[_LONGEST:-_LONGEST])


def _values_of(arguments: Any) -> list[str]:
    arguments = parsed(arguments)
    values = arguments.values() if isinstance(arguments, dict) else [arguments]
    return [as_text(value) for value in values]
