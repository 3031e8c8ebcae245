"""Decides whether a lap of a live run brought any news.

The rule judges the lap's tool calls. A live run also shows prompts and the outputs of steps, and
news in those is progress too. Between an agent and its tools, only the prompts count, because
the outputs there hold no more than the calls, the model's prose and the framework's bookkeeping.
"""

from __future__ import annotations

from deadlockguard._loops import stamps
from deadlockguard._loops.laps import Lap
from deadlockguard._loops.rule import POLLING, PROGRESS, CallMemory, Judgement, Kind, RecentSet

COUNTER = "that differ only by a counter"
NO_MODEL = "with no model call"
REWORDED = "that only reword earlier ones"
HIDDEN_STATE = "with the same input and output"

_LAPS_KEPT = 2_000
_DIGITS = b"0123456789"
_REWORDING = 0.1  # Saying the same thing again may bring this share of new words.
_GROWTH = 20  # A draft that is this many characters longer than ever before has gained matter.


class LapMemory:
    """What the laps of one branch have brought so far."""

    def __init__(self) -> None:
        self._calls = CallMemory()
        self._tools_run: set[str] = set()
        self._seen = RecentSet(_LAPS_KEPT)
        self._texts = RecentSet(_LAPS_KEPT)
        self._words = RecentSet(20_000)
        self._longest_reply = 0
        self._last_replies = self._last_key = 0
        self._successors: dict[int, int] = {}
        #: This says why the latest suspect lap is no proof, such as `COUNTER`.
        self.doubt = ""
        #: The latest lap's prompts had words that came from outside the loop.
        self.had_input = False

    def judge(self, lap: Lap) -> Judgement:
        if self._last_key == 0:  # Later prompts may quote what the loop itself has made up.
            self._calls.set_task("\n".join(lap.prompts))
        by_calls = self._judge_calls(lap) if lap.calls or lap.quoted_calls else None
        is_exchange = by_calls is not None and lap.model_calls > 0 and not lap.asks
        kind = self._judge_rest(lap, is_exchange, has_calls=by_calls is not None)
        if kind == "progress" or by_calls is PROGRESS:
            return PROGRESS
        if by_calls is POLLING or (lap.waits and self.doubt != REWORDED):
            return POLLING
        if by_calls is None:
            return Judgement(kind)
        return Judgement(by_calls.kind if kind == "stale" else kind, by_calls.causes)

    def _judge_calls(self, lap: Lap) -> Judgement:
        if not lap.calls:
            return self._calls.judge(lap.quoted_calls)
        # A call that ran as an activity comes back in the next request, where it is no new call.
        self._tools_run.update(call.name for call in lap.calls)
        judgement = self._calls.judge(lap.calls)
        others = [call for call in lap.quoted_calls if call.name not in self._tools_run]
        return PROGRESS if others and self._calls.judge(others) is PROGRESS else judgement

    def _judge_rest(self, lap: Lap, is_exchange: bool, *, has_calls: bool) -> Kind:
        repeats = self._seen.repeats
        same_prompts = lap.model_calls and repeats((lap.prompt_alike, lap.aside))
        # Counting alone, with no model and no words, is an ordinary `for` loop.
        may_count_rounds = lap.model_calls or lap.counts_in_words
        is_alike = may_count_rounds and repeats((lap.output_alike, lap.prompt_alike, lap.aside))
        is_reworded = lap.replies and (lap.answers or not has_calls) and self._is_reworded(lap)
        key = hash((lap.output, lap.prompt, lap.aside))
        is_in_order = self._follows_as_before(key)
        self.doubt = ""
        if is_exchange:
            if same_prompts:
                return "stale"
            # A prompt may count down the steps or tokens that are left.
            if not lap.answers and repeats((COUNTER, _wording_of(lap.prompts), lap.aside)):
                return self._doubt(COUNTER)
        elif repeats(key):
            if not lap.model_calls:
                return self._doubt(NO_MODEL)
            if not lap.shows_state:
                return self._doubt(HIDDEN_STATE)
            # A few stock phrases come back by chance, but only a loop keeps them in one order.
            return "stale" if is_in_order or has_calls else self._doubt(REWORDED)
        elif is_alike:
            return self._doubt(COUNTER)
        return self._doubt(REWORDED) if is_reworded and not lap.aside else "progress"

    def _follows_as_before(self, key: int) -> bool:
        """Tell whether no other lap than this one followed the previous lap last time."""
        if len(self._successors) >= _LAPS_KEPT:
            self._successors.clear()
        expected = self._successors.get(self._last_key, key)
        self._successors[self._last_key], self._last_key = key, key
        return expected == key

    def _doubt(self, doubt: str) -> Kind:
        self.doubt = doubt
        return "suspect"

    def _is_reworded(self, lap: Lap) -> bool:
        """Tell whether the replies changed, but only by words that the loop has already used."""
        said = _words_in(lap.replies)
        has_facts = self._words.count_new({word for word in said if not word.isalpha()}) > 0
        is_familiar = self._words.count_new(said) <= _REWORDING * len(said) and not has_facts
        unread = [text for text in lap.prompts if not self._texts.repeats(hash(text))]
        self.had_input = self._words.count_new(_words_in(unread)) > 0
        longest = max(map(len, lap.replies))
        has_grown = longest >= self._longest_reply + _GROWTH
        if has_grown:
            self._longest_reply = longest
        has_changed, self._last_replies = hash(lap.replies) != self._last_replies, hash(lap.replies)
        return has_changed and is_familiar and not (self.had_input or has_grown)


def _wording_of(texts: tuple[str, ...]) -> int:
    return hash(frozenset(text.encode(errors="replace").translate(None, _DIGITS) for text in texts))


def _words_in(texts: tuple[str, ...] | list[str]) -> set[str]:
    return set(stamps.words_in(stamps.without_counters("\n".join(texts)).lower()))
