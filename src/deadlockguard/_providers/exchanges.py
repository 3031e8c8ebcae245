"""One HTTP request in progress: what it waits for, and whether it is being tried again.

Nothing here does any I/O. `sending.py` drives these objects. A report holds the host and statuses,
and never a path, query, header or body.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from deadlockguard._core import clock
from deadlockguard._core.activity import Activity, check_fence
from deadlockguard._core.runtime import mutex
from deadlockguard._cpython.thread_or_task import current_thread_or_task
from deadlockguard._providers.alarms import alarms
from deadlockguard._providers.events import Lines
from deadlockguard._providers.history import history_of

_RETRIED_STATUSES = (408, 409, 429)
# The providers' SDKs wait for at most 8 s between attempts, unless the server asks for longer.
_LONGEST_BACK_OFF, _LONGEST_RETRY_AFTER = 10.0, 120.0
_MOST_FAILURES_KEPT = 256
_COUNTS = {1: "one", 2: "two", 3: "three"}
_TIMED_OUT, NO_CONNECTION = "timed out", "could not connect or was cut off"


class Exchange:
    """A request to any server. It is named in reports, and its data is progress."""

    #: The driver must enforce this limit on silence.
    limit: float | None = None

    def __init__(self, activity: Activity, request: Any, earlier: Exchange | None) -> None:
        self.activity, self._request = activity, request
        #: These say how the earlier attempts ended. Only the last few are kept.
        self._failures: list[str] = earlier._failures[-99:] if earlier else []
        self._attempt: int = earlier._attempt + 1 if earlier else 1
        self._has_response = self._has_content = self._has_filler = self._is_over = False
        self._awaits_retry = False
        self._events: Lines | None = None
        self._decode: Callable[[bytes], bytes] | None = None
        activity.begin_request(self)

    # What a report says

    def describe(self) -> str:
        peer = self._peer()
        if self._awaits_retry:
            doing = f"waiting to try {peer} again after attempt {self._attempt}"
        else:
            what = "the first content" if self._has_response else "the first byte"
            doing = f"waiting for {'more content' if self._has_content else what} from {peer}"
            doing += ", which sends only keep-alives or empty deltas" if self._has_filler else ""
            doing += f", attempt {self._attempt}" if self._attempt > 1 else ""
        if not self._failures:
            return doing
        last = self._failures[-1]
        others = [i for i, failure in enumerate(reversed(self._failures)) if failure != last]
        count = others[0] if others else len(self._failures)
        return f"{doing}; the last {_COUNTS.get(count, count)} {last}"

    def fix(self) -> str:
        if self._failures and self._failures[-1] == "got HTTP 429":
            return "the server is rate limiting. Lower the concurrency."
        return "check that server, and set `tool_timeout` or `timeout` so that the run goes on."

    def close(self) -> None:
        """The core unwinds the thread or task. Other work may share this stream, as MCP's does."""

    def _peer(self) -> str:
        url = self._request.url
        protocol = "the MCP server at " if "mcp-protocol-version" in self._request.headers else ""
        port = "" if url.port in (None, 80, 443) else f":{url.port}"
        return f"{protocol}{url.host}{port}"

    # What the driver calls. Each wait for the server stands between `begin_wait` and `end_wait`.

    def begin_wait(self, wake: Callable[[], object] | None) -> None:
        """`wake` ends the wait from any thread, without blocking."""

    def end_wait(self) -> None:
        pass

    def check(self) -> None:
        """Raise if the request has been stopped or has timed out."""

    def opened(
        self, status: int, headers: Mapping[str, str], decode: Callable[[bytes], bytes] | None
    ) -> None:
        self._has_response, self._decode = True, decode
        if status in _RETRIED_STATUSES or status >= 500:
            self._await_retry(f"got HTTP {status}", _retry_after(headers))
        else:
            self._expect(status, headers.get("content-type", ""))

    def _expect(self, status: int, content_type: str) -> None:
        if "text/event-stream" in content_type:
            self._events = Lines()

    def received(self, chunk: bytes) -> None:
        check_fence()
        if self._is_over:
            return
        try:
            data = self._decode(chunk) if self._decode else chunk
        except Exception:  # The client will raise its own error for this.
            return
        events = self._events
        if events is None:
            is_content = bool(data.strip())
        else:
            is_content = not all(map(_is_ping, events.feed(data))) or events.is_within_data
        self._has_filler = not is_content
        if is_content:
            self._has_content = True
            self.activity.timer.touch(clock.now())

    def completed(self) -> None:
        """The whole body has come."""
        self.ended()

    def failed(self, error: BaseException | None) -> None:
        """The response is closed or will never come. After `completed` this does nothing."""
        if isinstance(error, Exception) and not self._has_content:
            is_timeout = "Timeout" in type(error).__name__
            self._await_retry(_TIMED_OUT if is_timeout else NO_CONNECTION)
        self.ended()

    def ended(self) -> None:
        if not self._is_over:
            self._is_over = True
            self.activity.end_request(self)

    def _await_retry(self, failure: str, retry_after: float = 0.0) -> None:
        """Stay in reports for as long as a client may sleep before its next attempt."""
        if self._is_over:
            return
        self._is_over = self._awaits_retry = True
        self._failures.append(failure)
        key, failed = _key(self._request), history_of(self.activity).failed
        with mutex:
            if key in failed:
                failed[key]._forget()
            failed[key] = self
            if len(failed) > _MOST_FAILURES_KEPT:
                next(iter(failed.values()))._forget()
            # The exchange itself owns the alarm for silence, which the error's body still needs.
            alarms().set(self._forget, clock.now() + retry_after + _LONGEST_BACK_OFF, self._forget)

    def _forget(self) -> None:
        history_of(self.activity).failed.pop(_key(self._request), None)
        self.activity.end_request(self)
        alarms().cancel(self._forget)


def earlier_attempt(activity: Activity, request: Any) -> Exchange | None:
    """Return the failed request that this one repeats, if there is one."""
    if not (failed := history_of(activity).failed):
        return None
    with mutex:
        earlier = failed.get(_key(request))
        if earlier is not None:
            earlier._forget()
        # This thread or task is no longer sleeping before a retry of anything else.
        here = current_thread_or_task()
        for other in failed.values():
            if (activity.requests or {}).get(other) == here:
                activity.end_request(other)
    return earlier


def _key(request: Any) -> object:
    try:
        return request.method, request.url, hash(request.content)
    except RuntimeError:  # The body is a stream.
        return request.method, request.url


def _retry_after(headers: Mapping[str, str]) -> float:
    seconds = headers.get("retry-after", "")
    return min(float(seconds), _LONGEST_RETRY_AFTER) if seconds.isdecimal() else 0.0


def _is_ping(event: object) -> bool:
    return isinstance(event, dict) and "ping" in (event.get("method"), event.get("type"))
