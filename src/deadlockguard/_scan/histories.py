"""Works out which conversation each excerpt belongs to, and which of its entries are new.

A request log or a stream of states repeats the whole history in every record, and mixes many
conversations with no ids. So conversations are recognised by content: a history continues the
conversation whose entries it starts with. Two that open alike are one until they differ, and the
second is then judged from its beginning, so neither is ever judged with the other's entries.
Agents also rewrite their histories, to clear old results or to give the time. Such a history is
recognised by the id of a tool call, which the provider made at random.

Memory is bounded. Entries are remembered only as hashes, the oldest of which are forgotten, and
the conversation that has been quiet for longest is closed when too many are open.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from itertools import accumulate, dropwhile, islice, takewhile

from deadlockguard._scan.conversation import Conversation
from deadlockguard._scan.records import Entry, Excerpt, unreadable

MAX_OPEN = 1000
_REMEMBERED = 200_000
_NOTHING = 0  # This is the hash of a history with no entries.
_RANDOM_ID = 16  # An id that is shorter, such as `call_1`, may be in any number of conversations.
_OUT_OF_ORDER = "trimmed request out of order; sort the log oldest first"


@dataclass(slots=True, eq=False)
class _History:
    conversation: Conversation
    #: This is the hash of all its entries, in order.
    whole: int = _NOTHING
    #: The model's last answer is held back, as the next request may spell it another way.
    reply: list[Entry] = field(default_factory=list)
    instructions: int | None = None
    last_update: list[int] = field(default_factory=list)
    #: For each way of finding it, this holds the key under which it is filed.
    keys: dict[str, Hashable] = field(default_factory=dict)


class Histories:
    def __init__(self, begin: Callable[[], Conversation]) -> None:
        self._begin = begin
        self._open: OrderedDict[_History, None] = OrderedDict()
        self._index: dict[tuple[str, Hashable], _History] = {}
        self._seen: set[int] = set()
        self._seen_earlier: set[int] = set()

    def add(self, excerpt: Excerpt) -> None:
        if excerpt.kind == "history":
            _hold_back_reminders(excerpt)
        found = self._match(excerpt) if excerpt.kind == "history" else self._follow(excerpt)
        if found is None:
            return
        history, entries = found
        self._open.move_to_end(history)
        self._file(history, "name", (excerpt.conversation, excerpt.channel))
        history.conversation.name = excerpt.conversation or history.conversation.name
        self._extend(history, entries)
        history.reply = excerpt.reply
        if excerpt.response_id:
            self._file(history, "response", excerpt.response_id)

    def close(self) -> None:
        while self._open:
            self._close_oldest()

    def _match(self, excerpt: Excerpt) -> tuple[_History, list[Entry]] | None:
        """Find the conversation that a history continues. Return None if nothing in it is new."""
        if any(entry.is_plain for entry in excerpt.entries):
            return self._follow(excerpt)  # Heartbeats may repeat without being a history.
        entries = [entry for entry in excerpt.entries if _has_content(entry)]
        hashes = list(map(_hash, entries))
        prefixes = list(accumulate(hashes, _extended, initial=_NOTHING))
        if not entries or self._has_seen(prefixes[-1]):
            history = self._index.get(("whole", prefixes[-1]))
            if history is not None:
                self._file(history, "name", (excerpt.conversation, excerpt.channel))
            # A later request may name this response, and must then find a history of its own.
            return (self._new(), excerpt.entries) if excerpt.response_id else None
        for count in range(len(entries) - 1, 0, -1):
            if history := self._index.get(("whole", prefixes[count])):
                return history, entries[count:]
        if found := self._match_trimmed(hashes) or self._match_rewritten(entries):
            return found[0], entries[found[1] :]
        last_lap = dropwhile(_is_result, reversed(entries))
        if any(self._has_seen(call) for entry in islice(last_lap, 1) for call in _unique(entry)):
            # The log has this request twice, or has the newest first. If they are also trimmed,
            # this one has calls from before those that have been judged.
            if all(self._has_seen(call) for entry in entries for call in _unique(entry)):
                return None
            return self._follow(Excerpt([unreadable(_OUT_OF_ORDER)]))
        if excerpt.is_fragment:
            return self._follow(excerpt)
        return self._new(), excerpt.entries

    def _match_trimmed(self, hashes: list[int]) -> tuple[_History, int] | None:
        """A trimmed history has lost its oldest entries, but still holds the last that we read."""
        for count in range(len(hashes), 1, -1):
            history = self._index.get(("last", hashes[count - 1]))
            if history and all(self._has_seen(hash((history, each))) for each in hashes[:count]):
                return history, count
        return None

    def _match_rewritten(self, entries: list[Entry]) -> tuple[_History, int] | None:
        """A rewritten history still holds the last call that we read."""
        for count in range(len(entries), 0, -1):
            for call in _unique(entries[count - 1]):
                if history := self._index.get(("call", call)):
                    return history, count + len([*takewhile(_is_result, entries[count:])])
        return None

    def _follow(self, excerpt: Excerpt) -> tuple[_History, list[Entry]]:
        """Find the conversation to which entries are added, by the ids that the file gives."""
        entries = excerpt.entries
        if excerpt.previous_response_id is None:
            history = self._index.get(("name", (excerpt.conversation, excerpt.channel)))
        elif not (history := self._index.get(("response", excerpt.previous_response_id))):
            entries = [unreadable("previous response that is not in the file"), *entries]
        is_linked = excerpt.previous_response_id or excerpt.conversation
        if history is None or (not is_linked and _starts_again(history, entries)):
            history = self._new()
        if excerpt.kind == "update":
            entries = self._unseen(history, entries)
        return history, history.reply + entries

    def _unseen(self, history: _History, entries: list[Entry]) -> list[Entry]:
        """A subgraph, or a node whose key has no reducer, returns the old messages too."""
        earlier, history.last_update = history.last_update, list(map(_hash, entries))
        if (added := _added_to(history, entries)) is not None:
            entries = added
        elif len(entries) > len(earlier) > 1 and history.last_update[: len(earlier)] == earlier:
            entries = entries[len(earlier) :]
        return [
            entry
            for entry in entries
            if not (
                entry.message.id and self._has_seen(hash((history, entry.message.id, _hash(entry))))
            )
        ]

    def _extend(self, history: _History, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if history.whole == _NOTHING and entry.message.role == "system" and entry.message.text:
                history.instructions = history.instructions or _hash(entry)
            if _has_content(entry) and not entry.is_plain:
                each = _hash(entry)
                history.whole = _extended(history.whole, each)
                self._remember(
                    history.whole, hash((history, each)), hash((history, entry.message.id, each))
                )
                self._file(history, "whole", history.whole)
                self._file(history, "last", each)
                for call in _unique(entry):
                    self._remember(call)
                    self._file(history, "call", call)
            history.conversation.add(entry)

    def _new(self) -> _History:
        if len(self._open) >= MAX_OPEN:
            self._close_oldest()
        history = _History(self._begin())
        self._open[history] = None
        return history

    def _close_oldest(self) -> None:
        history, _ = self._open.popitem(last=False)
        for way in history.keys:
            self._unfile(history, way)
        history.conversation.close(history.reply)

    def _file(self, history: _History, way: str, key: Hashable) -> None:
        self._unfile(history, way)
        history.keys[way] = key
        self._index[way, key] = history

    def _unfile(self, history: _History, way: str) -> None:
        if self._index.get((way, history.keys.get(way))) is history:
            del self._index[way, history.keys[way]]

    def _remember(self, *hashes: int) -> None:
        self._seen.update(hashes)
        if len(self._seen) > _REMEMBERED:
            self._seen, self._seen_earlier = set(), self._seen

    def _has_seen(self, value: int) -> bool:
        return value in self._seen or value in self._seen_earlier


def _hold_back_reminders(excerpt: Excerpt) -> None:
    """A request may end with a note after its last result, which the next request leaves out."""
    messages = [entry.message for entry in excerpt.entries[-2:]]
    if [bool(each.results) for each in messages] == [True, False] and messages[1].role == "user":
        excerpt.reply.insert(0, excerpt.entries.pop())


def _added_to(history: _History, entries: list[Entry]) -> list[Entry] | None:
    """Return what follows the whole history in an update whose messages have no ids to go by."""
    entries = [entry for entry in entries if _has_content(entry)]
    if not entries or entries[0].message.role != "user" or entries[0].message.id:
        return None
    prefixes = list(accumulate(map(_hash, entries), _extended, initial=_NOTHING))[1:]
    return entries[prefixes.index(history.whole) + 1 :] if history.whole in prefixes else None


def _starts_again(history: _History, entries: list[Entry]) -> bool:
    """In a list of single messages, each conversation opens with the same system prompt."""
    is_system = bool(entries) and entries[0].message.role == "system"
    return is_system and history.whole != _NOTHING and _hash(entries[0]) == history.instructions


def _unique(entry: Entry) -> list[int]:
    """Hash the calls that have random ids. Some models number them, as in `functions.search:0`."""
    calls = entry.message.calls
    return [hash(c) for c in calls if c.id and len(c.id) >= _RANDOM_ID and ":" not in c.id]


def _is_result(entry: Entry) -> bool:
    return bool(entry.message.results) and not entry.message.calls


def _has_content(entry: Entry) -> bool:
    """Instructions may change from request to request, and reasoning may be left out of one."""
    message = entry.message
    if message.role != "assistant":
        return message.role != "system"
    return bool(message.text or message.calls or message.results or message.unreadable)


def _hash(entry: Entry) -> int:
    """Names and message ids are left out, since a state has them and a prompt may not."""
    message = entry.message
    results = [(result.id, result.text) for result in message.results]
    return hash((message.role, message.text, *message.calls, *results, *message.unreadable))


def _extended(history: int, entry: int) -> int:
    return hash((history, entry))
