"""Judges one conversation, an entry at a time.

Tool calls are paired with their results and judged by the live rule. A tool is no speaker, and the
prose beside a call is not judged. What is left is talk, which has a rule of its own, since people
and models say the same thing in other words.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from deadlockguard._loops.circling import Likeness
from deadlockguard._loops.rule import Call, RecentSet, may_be_refused
from deadlockguard._model.messages import ToolCall, ToolResult, call_of
from deadlockguard._scan.actions import is_next_id, is_output, read_action
from deadlockguard._scan.calls import Caller
from deadlockguard._scan.heartbeats import Heartbeats, is_heartbeat
from deadlockguard._scan.progress import Progress
from deadlockguard._scan.records import Entry
from deadlockguard._scan.talk import Talk

_MAX_UNANSWERED = 256  # This many laps may wait for their results.

# LangGraph's supervisor and swarm, OpenAI's Agents SDK and Google's ADK name their handoffs so.
_HANDOFF = re.compile(r"(?:transfer|hand_?off|delegate)(?:_back)?_to_")

_Numbered = tuple[int, Entry]


@dataclass(slots=True, eq=False)
class _Lap:
    """The calls of one entry, while some of them wait for their results."""

    number: int
    agent: str
    unanswered: list[ToolCall]
    answered: list[Call] = field(default_factory=list)


class Conversation:
    def __init__(
        self, progress: Progress, objective: str | None, likeness: Likeness | None
    ) -> None:
        #: This is the file's id for it, if there is one.
        self.name: str | None = None
        self._progress = progress
        self._talk = Talk(progress, objective, likeness)
        self._heartbeats = Heartbeats()
        self._callers: dict[str, Caller] = {}
        self._request = self._task = ""
        #: This says whether nobody has spoken since the last result of a tool.
        self._is_after_result = False
        self._said = RecentSet(1000)
        #: These agents have made a handoff since anyone last brought news.
        self._handed_off: set[str] = set()
        self._laps: list[_Lap] = []
        #: Only the next entry shows whether a model's text was talk, a call, or prose before one.
        self._held: _Numbered | None = None
        self._last_plain_call: ToolCall | None = None

    def add(self, entry: Entry) -> None:
        self._progress.check_time()
        self._add(entry)

    def close(self, last_entries: Iterable[Entry]) -> None:
        for entry in last_entries:
            self._add(entry)
        self._release_held()
        self._judge_unanswered(keep=1)  # The recording may have ended before the last result came.
        loops = filter(None, (caller.loop_at_end() for caller in self._callers.values()))
        self._progress.report(
            self.name, [*self._heartbeats.findings(), *loops, *self._talk.findings()]
        )

    def _add(self, entry: Entry) -> None:
        number = self._progress.count(entry)
        message = entry.message
        if entry.is_plain:
            self._heartbeats.add(number, entry)
        if message.unreadable:
            self._talk.note_news()  # What we cannot read may have been news.
        if message.calls or message.results:
            self._add_tool_use(number, entry)
        elif message.role != "system" and not message.unreadable:
            self._add_text(number, entry)

    def _add_tool_use(self, number: int, entry: Entry) -> None:
        message, held = entry.message, self._held
        if (
            held
            and message.calls
            and held[1].agent == entry.agent
            and not _hands_off(message.calls)
        ):
            self._held = None
        elif held and not message.calls and not self._laps and (call := _call_in(held[1], entry)):
            self._take_held_as(call)
        self._release_held()
        if message.calls:
            self._judge_unanswered(keep=_MAX_UNANSWERED)
            self._laps.append(_Lap(number, entry.agent, list(message.calls)))
        for result in message.results:
            self._answer(self._lap_of(result, number), result)

    def _add_text(self, number: int, entry: Entry) -> None:
        message, held = entry.message, self._held
        is_user = message.role == "user"
        if held and entry.reply_id and entry.reply_id == held[1].reply_id:
            held[1].message.text += message.text
        elif held and _may_answer(entry, held[1]) and (call := _call_in(held[1], entry)):
            if entry.is_plain:
                self._add_plain_lap(held, call, (number, entry))
            else:
                self._take_held_as(call)
                self._answer(self._laps[-1], ToolResult(None, None, message.text))
        elif is_user and self._laps and not held:
            self._answer(self._laps[-1], ToolResult(None, None, message.text))
        elif message.text or entry.is_plain:
            self._release_held()
            self._held = number, entry
            if is_user:
                self._release_held()

    def _add_plain_lap(self, request: _Numbered, call: ToolCall, answer: _Numbered) -> None:
        """`agent_id` entries have no task that could list a batch, so the next id is let pass."""
        self._held = None
        made = Call(call.name, call.arguments, answer[1].message.text)
        is_next = is_next_id(call, self._last_plain_call)
        has_news = is_next or self._caller(request[1].agent).add_lap(request[0], [made])
        self._last_plain_call = call
        self._talk.add_call(request, answer, may_be_refused(made), has_news)

    def _take_held_as(self, call: ToolCall) -> None:
        if self._held:
            self._laps.append(_Lap(self._held[0], self._held[1].agent, [call]))
        self._held = None

    def _release_held(self) -> None:
        if self._held is None:
            return
        (number, entry), self._held = self._held, None
        call, result = read_action(entry.message.text) or (None, None)
        if call and result and entry.message.role != "user":
            self._judge(_Lap(number, entry.agent, [], [Call(call.name, call.arguments, result)]))
        else:
            self._add_talk(number, entry)

    def _lap_of(self, result: ToolResult, number: int) -> _Lap:
        """Find a result's lap by its id, or else take the oldest that called a tool of its name."""
        for lap in reversed(self._laps) if result.id else self._laps:
            if any(_is_answer(result, call) for call in lap.unanswered):
                return lap
        if not self._laps:
            # The call is not in the recording, so it must not pass for a repeat of another.
            self._laps.append(_Lap(number, "assistant", [call_of(result.name or "a tool", number)]))
        return self._laps[-1]

    def _answer(self, lap: _Lap, result: ToolResult) -> None:
        call = next((c for c in lap.unanswered if _is_answer(result, c)), lap.unanswered[0])
        lap.unanswered.remove(call)
        lap.answered.append(Call(call.name, call.arguments, result.text, result.failed))
        if not lap.unanswered:
            self._laps.remove(lap)
            self._judge(lap)

    def _judge_unanswered(self, keep: int) -> None:
        while len(self._laps) > keep:
            lap = self._laps.pop(0)
            # With no result to go by, a call brings news if it is a new call.
            lap.answered += [Call(c.name, c.arguments, _word_for(c)) for c in lap.unanswered]
            self._judge(lap)

    def _judge(self, lap: _Lap) -> None:
        self._is_after_result = True
        caller, is_handoff = self._caller(lap.agent), _hands_off(lap.answered)
        # A handoff's result is always the same. What came of it is the work that followed.
        if is_handoff and lap.agent not in self._handed_off:
            self._handed_off.add(lap.agent)
            caller.add_answer()
        if caller.add_lap(lap.number, lap.answered) and not is_handoff:
            self._talk.note_news()
            self._handed_off.clear()

    def _caller(self, agent: str) -> Caller:
        if agent not in self._callers:
            self._callers[agent] = Caller(agent, self._task)
        return self._callers[agent]

    def _add_talk(self, number: int, entry: Entry) -> None:
        is_note = self._is_after_result and _is_unnamed_user(entry)
        self._judge_unanswered(keep=0)
        self._is_after_result = False
        is_repeat = self._said.repeats(hash(entry.message.text))
        # CrewAI puts the same note after every result. That is nobody's turn to speak.
        if not (is_note and is_repeat):
            self._talk.add(number, entry)
        if is_repeat:
            return
        self._handed_off.clear()
        if entry.message.role == "user":
            self._begin_task(entry.message.text, is_note)
        elif entry.agent in self._callers:
            self._callers[entry.agent].add_answer()

    def _begin_task(self, text: str, is_note: bool) -> None:
        """A note in the middle of the work leaves the request in force, with any batch in it."""
        if is_note:
            self._task = f"{self._request}\n{text}"
        else:
            self._request = self._task = text
        for caller in self._callers.values():
            caller.begin_task(self._task)


def _hands_off(calls: Iterable[ToolCall | Call]) -> bool:
    return all(_HANDOFF.match(call.name) for call in calls)


def _is_unnamed_user(entry: Entry) -> bool:
    return entry.message.role == "user" and not (entry.message.name or entry.is_plain)


def _may_answer(entry: Entry, earlier: Entry) -> bool:
    """Return whether an entry of text may be the result of a call in the entry before it."""
    if not entry.is_plain:
        return entry.message.role == "user"
    if entry.agent == earlier.agent or is_heartbeat(entry) or is_heartbeat(earlier):
        return False
    # One agent may show code to another without anything being run.
    shows_code = earlier.message.text.rstrip().endswith("```")
    return not shows_code or entry.agent in ("tool", "user") or is_output(entry.message.text)


def _call_in(entry: Entry, answer: Entry) -> ToolCall | None:
    """Return the call that an entry makes in its text, if the next entry is its result."""
    call, result = read_action(entry.message.text) or (None, None)
    if call is None and (
        answer.message.results or answer.agent == "tool" or is_output(answer.message.text)
    ):
        return call_of("a tool", entry.message.text)
    return call if result is None else None


def _is_answer(result: ToolResult, call: ToolCall) -> bool:
    if result.id and call.id:
        return result.id == call.id
    return result.name in (None, call.name)


def _word_for(call: ToolCall) -> str:
    return str(hash((call.name, call.arguments)))
