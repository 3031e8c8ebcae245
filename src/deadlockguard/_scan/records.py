"""What the readers of every format hand to the rest of the scan."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from deadlockguard._model.messages import Message, ToolCall, ToolResult
from deadlockguard.errors import GuardError


class BadInput(GuardError, ValueError):
    """A recorded conversation cannot be read."""


class OutOfTime(Exception):
    """The budget ran out before the next entry came."""


@dataclass(slots=True)
class Entry:
    """One message or heartbeat of one agent."""

    agent: str
    message: Message
    state: str = ""
    blocked_on: tuple[str, ...] = ()
    #: It was written in our own `agent_id` form, which does not say what is a call or a result.
    is_plain: bool = False
    #: The chunks of one streamed reply share this id.
    reply_id: str | None = None


@dataclass(slots=True)
class Excerpt:
    """The entries of one conversation that one record of a file holds."""

    entries: list[Entry]
    #: New entries follow what came before. A history starts from the beginning, so it may repeat
    #: earlier records. A node's update is usually new, but may be the whole history too.
    kind: Literal["new", "history", "update"] = "new"
    #: This is the file's own id for the thread, session or trace.
    conversation: str | None = None
    #: This is the model's answer to a history, which the next history will hold again.
    reply: list[Entry] = field(default_factory=list)
    #: OpenAI's Responses API can keep the history itself, and links its requests by these ids.
    response_id: str | None = None
    previous_response_id: str | None = None
    #: One thread or trace may hold several lists of entries, which are judged apart.
    channel: str = ""

    @property
    def is_fragment(self) -> bool:
        """Whether it is too little to be a history: no question, and at most one model's turn."""
        messages = [entry.message for entry in self.entries]
        if any(message.role == "user" and not message.results for message in messages):
            return False
        return sum(message.role == "assistant" for message in messages) <= 1


@dataclass(slots=True)
class Span:
    """A model call, a tool call or a graph's state, as a tracing system recorded it."""

    kind: Literal["model", "state", "tool"]
    trace: str | None
    #: Start times of one file sort correctly as text.
    start: str
    is_root: bool
    #: This is empty if the tracer was told not to record content.
    excerpts: list[Excerpt]
    session: str | None = None


Record = Excerpt | Span


def unreadable(what: str) -> Entry:
    """Return an entry that stands for something missing, so that the verdict cannot be NORMAL."""
    return Entry("assistant", Message("system", unreadable=[what]))


def tool_use(agent: str, call: ToolCall, result: ToolResult | None) -> Entry:
    return Entry(agent, Message("assistant", calls=[call], results=[result] if result else []))
