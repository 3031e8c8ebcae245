"""One HTTP request to a model: how long it has been silent, and what its bytes mean.

Guarantees:
- Silence is counted only while the client waits for the server, so a slow reader is never blamed.
- A reader is woken only under the mutex and while it is waiting. Its connection cannot be back in
  the pool at that moment, so no other request is touched.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from deadlockguard._core import clock, reporting
from deadlockguard._core.activity import Activity, check_fence
from deadlockguard._core.runtime import mutex
from deadlockguard._cpython import blocking, stacks
from deadlockguard._cpython.thread_or_task import current_thread_or_task
from deadlockguard._model.incident import Action, Incident, Step
from deadlockguard._providers.alarms import alarms
from deadlockguard._providers.calls import ModelCall
from deadlockguard._providers.exchanges import NO_CONNECTION, Exchange
from deadlockguard._providers.history import agent_of, history_of
from deadlockguard._providers.replies import Completion, StreamedReply, WholeReply, reader_for
from deadlockguard.errors import Abandoned, StallError

# Within this many seconds, an event with no content is only part of a healthy stream.
_OPENING = 0.1
# After this many seconds outside a read, it is the reader that holds a stream up.
_UNREAD = 0.5
# A client gets this many seconds to fail by its own timeout, before its wait is unwound.
_TIME_TO_FAIL = 1.0


class LeftOpen(Exception):
    """The reply is whole, and its server has not ended the body. The driver ends it instead."""


class Overdue(BaseException):
    """This unwinds a sync wait past its client's handlers. The driver then fails the request."""


class ModelExchange(Exchange):
    """One attempt at a model call. It can time out, and it is closed on a stop."""

    def __init__(
        self, call: ModelCall, activity: Activity, request: Any, earlier: Exchange | None
    ) -> None:
        self.call = call
        call.is_sending, call.timeout_error = True, None
        self._limit = call.silence_limit()
        self.limit = None if activity.observes else self._limit
        #: The driver says whether the caller reads the response as a stream.
        self.is_passed_on = False
        #: The driver sets this, and it closes the response from any thread without blocking.
        self.release: Callable[[], object] | None = None
        #: The driver sets this too, to make its client's own timeout error from a message.
        self.timeout_error: Callable[[str], Exception] = TimeoutError
        self._reader: WholeReply | StreamedReply | None = None
        self._is_answer = self._is_stopped = self._must_fail = self._is_left_open = False
        self._characters = 0
        self._silence = self._longest_silence = 0.0
        self._waiting_since: float | None = None
        self._read_at = clock.now()
        self._wake: Callable[[], object] | None = None
        #: This thread is the one that waits, which for a stream need not be the sender.
        self._thread = 0
        self._timeout: Incident | None = None
        self._sender = current_thread_or_task()
        super().__init__(activity, request, earlier)  # The watchdog can see it from here on.

    @property
    def must_read_ahead(self) -> bool:
        """A whole reply is read to its end, and a stream with a limit to its first content."""
        if not self.is_passed_on:
            return not self._is_over
        return self.limit is not None and not (self._has_content or self._is_over)

    @property
    def is_whole_answer(self) -> bool:
        return self._is_answer and not self.is_passed_on

    def _is_unread(self) -> bool:
        return not (self._is_over or self._waiting_since) and clock.now() > self._read_at + _UNREAD

    def describe(self) -> str:
        if self._is_left_open:
            return f"waiting for {self._peer()} to end a response that has given the whole reply"
        if self._is_unread():
            return f"not reading its open stream from {self._peer()}"
        streamed = "; part of the reply was already streamed, which a retry repeats"
        return super().describe() + (streamed if self.call.has_streamed else "")

    def _peer(self) -> str:
        return f"{super()._peer()} ({self.call.prompt.model})"

    def fix(self) -> str:
        if self._is_left_open:
            return "the reply was used. Look for a proxy or gateway that keeps responses open."
        if self._is_unread():
            return "look at the code that reads that stream, since the provider is not the cause."
        last = self._failures[-1] if self._failures else ""
        if last == "got HTTP 429":
            return "the provider is rate limiting. Lower the concurrency, or add a backup model."
        if last.startswith("got HTTP"):
            return "the provider is failing. Add a backup model, or a `fallback`."
        if last == NO_CONNECTION:
            return "the provider cannot be reached. Check its address, the network and any proxy."
        if self._limit is None:
            return "set `model_timeout`, so that a silent request fails and is sent again."
        if self._has_content or self.is_passed_on:
            return "the provider has gone silent. Set `retries`, or add a backup model."
        return (
            "set `retries`, or add a backup model. If the model only needs longer, stream its "
            "reply or raise `model_timeout`."
        )

    def close(self) -> None:
        with mutex:
            self._is_stopped = self._must_fail = True
            if self._waiting_since is not None:
                self._wake_reader()
            elif self.release is not None and not self._is_over:
                self.release()

    def begin_wait(self, wake: Callable[[], object] | None) -> None:
        with mutex:
            if self._must_fail:
                self.check()
            now = self._waiting_since = clock.now()
            self._wake, self._thread = wake, threading.get_ident()
            if self._limit is not None and self._timeout is None:
                alarms().set(self, now + self._limit - self._silence, self.time_out)

    def end_wait(self) -> None:
        with mutex:
            now = self._read_at = clock.now()
            if self._waiting_since is not None:
                self._silence += now - self._waiting_since
            self._waiting_since = self._wake = None
            if self._limit is not None:
                alarms().cancel(self)

    def _is_abandoned(self) -> bool:
        """This holds from the stop on, though the watchdog comes to `close` a moment later."""
        activity = self.activity
        return self._is_stopped or (activity.fenced and activity.includes(self._sender))

    def check(self) -> None:
        if self._is_abandoned():
            raise Abandoned
        if self._must_fail and self._is_left_open:
            raise LeftOpen
        if self._must_fail and self._timeout is not None:
            try:  # This makes ours the context too, since CrewAI overwrites an error's cause.
                raise StallError(self._timeout)
            except StallError as cause:
                self.call.timeout_error = self.timeout_error(self._timeout.headline)
                raise self.call.timeout_error from cause

    def time_out(self) -> None:
        with mutex:
            if self._timeout is not None or self._limit is None or self._is_abandoned():
                return
            self._is_left_open = self._is_over and self._is_answer
            incident = self._timeout = self.call.timeout(self._limit, self.describe(), self.fix())
            if self.limit is None:
                would_have: Action | None = "reported" if self._is_left_open else None
                reporting.observe(incident, self.activity, would_have=would_have)
                return
            self._must_fail = True
            if self._is_left_open:
                reporting.report(incident, self.activity)
            else:
                self._fail(incident)
            self._wake_reader()

    def _fail(self, incident: Incident) -> None:
        incident.steps.append(Step("stopped"))
        reporting.record(incident, self.activity)
        history_of(agent_of(self.activity)).timeouts.append(incident)
        if self._waiting_since is not None and self._wake is None:
            alarms().set(self, clock.now() + _TIME_TO_FAIL, self._unwind_wait)

    def _unwind_wait(self) -> None:
        """A socket's timeout starts again for each address, and each keep-alive that a hook reads.

        The mutex is held, so the thread cannot have left its wait for this request.
        """
        from deadlockguard._cpython.unwind import unwind  # It loads ctypes, which few runs need.

        frames = stacks.frames_of(self._thread)
        if not frames or self._is_abandoned():
            return
        if not (blocking.socket_in(frames[-1]) and unwind(self._thread, frames, Overdue)):
            alarms().set(self, clock.now() + _TIME_TO_FAIL, self._unwind_wait)

    def _wake_reader(self) -> None:
        if self._wake is not None:
            with suppress(OSError, RuntimeError):  # The socket or the event loop has closed.
                self._wake()

    # The response

    def _expect(self, status: int, content_type: str) -> None:
        self._is_answer = 200 <= status < 300
        if not self._is_answer:
            self.ended()
        elif self.call.prompt.api is not None:
            self._reader = reader_for(content_type)

    def received(self, chunk: bytes) -> None:
        if self._must_fail or self.activity.fenced:
            self.check()
            check_fence()
        if self._is_over and not self._is_answer:
            return
        reader = self._reader
        try:
            data = self._decode(chunk) if self._decode else chunk
            text = reader.feed(data) if reader else "" if data.strip() else None
        except Exception:  # A reply that we cannot read must not fail the call.
            reader, self._reader, self._decode, text = None, None, None, ""
        if self._is_over:  # A gateway may go on with more than the one reply.
            self._silence = self._silence if text is None else 0.0
            return
        if text is None:
            self._has_filler = self._silence > _OPENING
        else:
            self._take_content(text)
        if reader is not None and reader.is_over:
            self.completed()
        elif self._limit is not None and self._silence >= self._limit:
            self.time_out()
            self.check()

    def _take_content(self, text: str) -> None:
        self._has_content, self._has_filler = True, False
        self._characters += len(text)
        self.call.has_streamed |= self.is_passed_on
        if self.call.is_progress(text):
            if self._silence > self._longest_silence:
                self._longest_silence = self._silence
            self._silence = 0.0

    def _reply(self) -> Completion:
        try:
            return self._reader.completion() if self._reader else Completion.unreadable()
        except Exception:  # As in `received`.
            return Completion.unreadable()

    def completed(self) -> None:
        """The whole reply has come. A stream's call ends here, since it cannot be sent again."""
        if self._is_over:
            return
        self._is_over, call = True, self.call
        self.activity.end_request(self)
        call.received(self._reply(), self._characters)
        call.is_sending = False
        call.learn(max(self._longest_silence, self._silence))
        if self.is_passed_on and not call.is_announced:
            call.finish()

    def ended(self) -> None:
        if not self._is_over and self._has_content:
            reply = self._reply()
            if reply.finish:  # The client has read all that it needs.
                return self.completed()
            self.call.charge(reply, self._characters)
        if not self._is_over:
            self.call.is_sending = False
            if not self.call.is_announced:
                self.call.fail()
        return super().ended()

    def _await_retry(self, failure: str, retry_after: float = 0.0) -> None:
        self.call.is_sending = False
        super()._await_retry(failure, retry_after)
