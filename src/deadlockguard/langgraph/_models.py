"""Reports each call of a LangChain model, and delivers corrections and wrap-ups to the model.

A callback can see a call but cannot change it, so the models' public methods are wrapped. What is
added goes into that one prompt, and never into the graph's state. Outside guarded work, the
wrappers only pass the call on.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator, Iterator
from contextlib import (
    AbstractContextManager,
    aclosing,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from functools import partial
from typing import Any

from langchain_core.messages import AIMessageChunk, BaseMessage, HumanMessage
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.outputs import LLMResult
from langchain_core.runnables.config import var_child_runnable_config

from deadlockguard._core import calls
from deadlockguard._core.activity import Activity, current
from deadlockguard._core.generators import aiterate, iterate
from deadlockguard._core.relaying import relaying
from deadlockguard._core.work import Args, Kwargs, Work
from deadlockguard._model.policy import Policy
from deadlockguard._providers.calls import ModelCall
from deadlockguard._providers.replies import Completion
from deadlockguard.langgraph import _optional
from deadlockguard.langgraph._listener import model_call, with_listener
from deadlockguard.langgraph._task_context import task_of
from deadlockguard.langgraph._wrapping import wrap_method

_TOOL_OPTIONS = ("tools", "tool_choice", "parallel_tool_calls", "functions", "function_call")
_FINISH_REASONS = ("finish_reason", "stop_reason", "stopReason", "done_reason")
#: The models of these packages make HTTP requests, which can be made to fail where they are.
_ON_HTTP = ("langchain_openai.", "langchain_anthropic.", "langchain_aws.")


def wrap_models() -> None:
    generating = {"generate": _around_generate, "agenerate": _around_agenerate}
    streaming = {"stream": _around_stream, "astream": _around_astream}
    for kind in ("BaseLLM", "BaseChatModel"):
        _optional.wrap(kind, generating | streaming)


def _around_generate(original: Any) -> Any:
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (call := _Call.of_batch(self, args, kwargs)) is None:
            return original(self, *args, **kwargs)
        with call, call.listening():
            while True:
                result = call.run(partial(original, self, [call.prompt], *args[1:], **call.options))
                if not call.finish_batch(result):
                    return result

    return generate


def _around_agenerate(original: Any) -> Any:
    async def agenerate(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (call := _Call.of_batch(self, args, kwargs)) is None:
            return await original(self, *args, **kwargs)
        with call, call.listening():
            while True:
                request = partial(original, self, [call.prompt], *args[1:], **call.options)
                result = await call.arun(request)
                if not call.finish_batch(result):
                    return result

    return agenerate


def _around_stream(original: Any) -> Any:
    def stream(self: Any, input: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        if (call := _Call.of(self, input, kwargs)) is None:
            yield from original(self, input, *args, **kwargs)
        else:
            with call.streaming():
                yield from call.chunks(original(self, call.prompt, *args, **call.options))

    return stream


def _around_astream(original: Any) -> Any:
    @relaying
    @contextmanager
    def astream(self: Any, input: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        if (call := _Call.of(self, input, kwargs)) is None:
            yield original(self, input, *args, **kwargs)
        else:
            with call.streaming():
                yield call.achunks(original(self, call.prompt, *args, **call.options))

    return astream


class _Call:
    """One call of a model. `prompt` and `options` are what the model must be given."""

    def __init__(self, record: ModelCall, model: Any, prompt: Any, options: Kwargs) -> None:
        self.record, self._model, self.prompt, self.options = record, model, prompt, options
        self._task = task_of(var_child_runnable_config.get() or {})
        self.is_open = self._is_heard = False
        self._chunks: list[Any] = []
        self._streamed_ids: dict[str, None] = {}
        self._errors: list[Exception] = []
        self._last_incident = record.activity.run.incidents[-1:]
        advice = record.take_advice()
        self._is_last = advice is not None and advice.last
        if advice is not None and isinstance(prompt, str):
            self.prompt = f"{prompt}\n\n{advice.text}"
        elif advice is not None:
            self.prompt = [*_messages_in(prompt), HumanMessage(advice.text)]
        if "callbacks" in options:
            self.options = options | {"callbacks": with_listener(options["callbacks"])}
        if self._is_last:
            self.options = {k: v for k, v in self.options.items() if k not in _TOOL_OPTIONS}

    @classmethod
    def of(cls, model: Any, prompt: Any, options: Kwargs) -> _Call | None:
        """Return None outside guarded work, and inside another model's call, which covers it."""
        outer = model_call.get()
        if current() is None or (outer is not None and outer.is_open):
            return None
        name = getattr(model, "model_name", None) or getattr(model, "model", None)
        name = name or getattr(model, "model_id", None)
        record = ModelCall.announce(
            name if isinstance(name, str) else type(model).__name__,
            prompt.to_messages() if _optional.is_a(prompt, "PromptValue") else prompt,
            filter(None, map(_tool_name, options.get("tools") or ())),
            options.get("max_tokens") or getattr(model, "max_tokens", None),
        )
        if record is not None and (limiter := getattr(model, "rate_limiter", None)):
            wrap_method(type(limiter), "acquire", _around_acquire)
            wrap_method(type(limiter), "aacquire", _around_aacquire)
        return None if record is None else cls(record, model, prompt, options)

    @classmethod
    def of_batch(cls, model: Any, args: Args, options: Kwargs) -> _Call | None:
        """Leave a call with several prompts to the HTTP wrapper, which sees each request."""
        return cls.of(model, args[0][0], options) if args and len(args[0]) == 1 else None

    def __enter__(self) -> None:
        self.is_open = True

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.is_open = False
        self.record.fail()
        activity = self.record.activity
        had_incident = activity.run.incidents[-1:] != self._last_incident
        if (
            isinstance(error, Exception)
            and had_incident
            and not (activity.fenced or activity.observes)
        ):
            self._withdraw()  # Whatever handles a `model_timeout` may well ask again.

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Take the chunks that the model reports in this block, which must not yield."""
        token = model_call.set(self)
        try:
            yield
        finally:
            with suppress(ValueError):  # An unfinished coroutine is collected in another context.
                model_call.reset(token)

    def run(self, request: Callable[[], Any]) -> Any:
        """Make the request. Under `model_timeout` it is an activity, which can be stopped alone.

        A model with no HTTP request to fail then raises too, so that a backup model can answer.
        """
        if (work := self._work()) is None:
            return request()

        def attempt() -> Any:
            with self._inside():
                return request()

        with self._apart():
            return calls.call(work, attempt, (), {}, movable=True)

    async def arun(self, request: Callable[[], Awaitable[Any]]) -> Any:
        if (work := self._work()) is None:
            return await request()

        async def attempt() -> Any:
            with self._inside():
                return await request()

        with self._apart():
            return await calls.acall(work, attempt, (), {})

    @contextmanager
    def streaming(self) -> Iterator[None]:
        """The caller reads `chunks` or `achunks` in this block."""
        with self:
            with self._apart():
                yield
            self._finish_stream()

    def chunks(self, stream: Generator[Any, None, None]) -> Iterator[Any]:
        """Pass a stream on. Under `model_timeout` it is an activity, as a request is in `run`."""

        def read() -> Iterator[Any]:
            with self._inside(), closing(stream):
                while True:
                    with self.listening():
                        chunk = next(stream, None)
                    if chunk is None:
                        return
                    with self._passing_on(chunk, work):
                        yield chunk

        work = self._work()
        return read() if work is None else iterate(work, read, (), {}, movable=True)

    def achunks(self, stream: AsyncGenerator[Any, None]) -> AsyncIterator[Any]:
        async def read() -> AsyncIterator[Any]:
            with self._inside():
                async with aclosing(stream):
                    while True:
                        with self.listening():
                            chunk = await anext(stream, None)
                        if chunk is None:
                            return
                        with self._passing_on(chunk, work):
                            yield chunk

        work = self._work()
        return read() if work is None else aiterate(work, read, (), {})

    def _work(self) -> Work | None:
        caller = self.record.activity
        if caller.setting("model_timeout") is None or caller.observes:
            return None
        is_on_http = any(kind.__module__.startswith(_ON_HTTP) for kind in type(self._model).__mro__)
        return Work("model", "model", Policy(in_place=is_on_http or caller.setting("in_place")))

    def _wait_in(self, activity: Activity) -> None:
        if activity is not self.record.activity:
            with self.record.paused():
                self.record.activity = activity

    @contextmanager
    def _inside(self) -> Iterator[None]:
        """Keep a client's error for `_apart` to raise, or the core would put ours in its place."""
        self._wait_in(current() or self.record.activity)
        try:
            yield
        except Exception as error:
            self._errors.append(error)

    @contextmanager
    def _apart(self) -> Iterator[None]:
        caller = self.record.activity
        try:
            yield
        finally:
            self._wait_in(caller)
        if self._errors:
            raise self._errors.pop()

    def take(self, chunk: Any) -> None:
        """Note a message's chunk, a text model's token or a protocol event."""
        self._is_heard, text = True, _content_of(chunk)
        id = getattr(chunk, "id", None)
        if text and id and id not in self._streamed_ids:
            self._streamed_ids[id] = None
            if self._task is not None:
                self._task.note_streamed(id)
        self.record.content(text)

    def _withdraw(self) -> None:
        if self._task is not None:
            self._task.withdraw(self.record.activity.name, self._streamed_ids)
        self._streamed_ids = {}

    @contextmanager
    def _passing_on(self, chunk: Any, work: Work | None) -> Iterator[None]:
        """While the reader has a chunk, the model is not silent and nobody waits for it."""
        if not self._is_heard:  # The stream was given callbacks without the listener.
            self.record.content(_content_of(chunk))
        self._chunks.append(chunk)
        with self.record.paused(), nullcontext() if work is None else _as_block(work):
            yield

    def _finish_stream(self) -> None:
        if not self._chunks:
            return
        if isinstance(self._chunks[0], str):
            self._chunks = ["".join(self._chunks)]
        first, *others = self._chunks
        is_chunks = all(isinstance(chunk, AIMessageChunk) for chunk in self._chunks)
        reply = add_ai_message_chunks(first, *others) if others and is_chunks else first
        self.record.finish(_completion(reply, {}))

    def finish_batch(self, result: LLMResult) -> bool:
        """Return True if the model must be asked again."""
        if not result.generations or not result.generations[0]:
            return False
        generation = result.generations[0][0]
        reply: Any = getattr(generation, "message", generation.text)
        if self._is_last and getattr(reply, "tool_calls", None):
            reply.tool_calls = []
        completion = _completion(reply, generation.generation_info or {})
        if not self.record.finish(completion, can_repeat=True):
            return False
        self._withdraw()
        self.options = {name: value for name, value in self.options.items() if name != "run_id"}
        return True


@contextmanager
def _as_block(work: Work) -> Iterator[None]:
    """Reports look past a block to its caller, which here is the code that holds a stream up."""
    kind, work.kind = work.kind, "block"
    try:
        yield
    finally:
        work.kind = kind


def _around_acquire(original: Any) -> Any:
    def acquire(*args: Any, **kwargs: Any) -> Any:
        with _queued():
            return original(*args, **kwargs)

    return acquire


def _around_aacquire(original: Any) -> Any:
    async def aacquire(*args: Any, **kwargs: Any) -> Any:
        with _queued():
            return await original(*args, **kwargs)

    return aacquire


def _queued() -> AbstractContextManager[None]:
    """Stop the clock of `model_timeout`, since a wait for a rate limiter is not the model's."""
    call = model_call.get()
    return nullcontext() if call is None else call.record.paused()


def _messages_in(prompt: Any) -> list[Any]:
    return prompt.to_messages() if _optional.is_a(prompt, "PromptValue") else list(prompt)


def _tool_name(tool: Any) -> str | None:
    if isinstance(tool, dict):
        return (tool.get("function") or tool.get("toolSpec") or tool).get("name")
    return getattr(tool, "name", None)


def _content_of(chunk: Any) -> str:
    """Return the text, reasoning and tool arguments that a chunk brings."""
    if not isinstance(chunk, BaseMessage):
        return _text_in(chunk)
    blocks = [chunk.content] if isinstance(chunk.content, str) else chunk.content
    parts = [*blocks, *getattr(chunk, "tool_call_chunks", ()), chunk.additional_kwargs]
    return "".join(map(_text_in, parts))


def _text_in(part: Any) -> str:
    if isinstance(part, dict):
        return "".join(_text_in(value) for key, value in part.items() if key not in ("type", "id"))
    if isinstance(part, list):
        return "".join(map(_text_in, part))
    return part if isinstance(part, str) else ""


def _completion(reply: Any, about: dict[str, Any]) -> Completion:
    about = about | getattr(reply, "response_metadata", {})
    finish = next((str(about[key]) for key in _FINISH_REASONS if about.get(key)), None)
    usage = getattr(reply, "usage_metadata", None) or {}
    cached = (usage.get("input_token_details") or {}).get("cache_read") or 0
    tokens = usage.get("input_tokens"), usage.get("output_tokens")
    return Completion.of(reply, finish, *tokens, cached)
