"""Counts what a node's own code does through LangChain as progress, token by token.

The listener is added to the callbacks that a node passes on, so the graph's steps never pay for it.
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler

from deadlockguard._core.activity import check_fence, heartbeat

#: This is the call of a LangChain model that is in progress, which takes that model's chunks.
model_call: ContextVar[Any] = ContextVar("deadlockguard_langchain_call", default=None)


class _Listener(BaseCallbackHandler):
    """It goes first and unwinds stopped work, so that no other handler hears from that work."""

    run_inline = raise_error = True

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **kwargs: Any) -> None:
        check_fence()
        if call := model_call.get():
            call.take(getattr(chunk, "message", token))
        elif token:
            heartbeat()

    def on_stream_event(self, event: Any, **kwargs: Any) -> None:
        """Under `stream_events(version="v3")`, a model reports these in place of tokens."""
        is_start = event.get("event") == "content-block-start"
        self.on_llm_new_token(event.get("content" if is_start else "delta"))

    def _progress(self, *args: Any, **kwargs: Any) -> None:
        heartbeat()

    on_chain_start = on_chat_model_start = on_llm_start = on_llm_end = _progress
    on_custom_event = _progress
    on_tool_start = on_tool_end = on_retriever_start = on_retriever_end = _progress


_LISTENER = _Listener()


def listen(config: Any) -> None:
    """Listen to whatever is called with `config`, whose callbacks were made for one step."""
    callbacks = config and config.get("callbacks")
    if _LISTENER not in getattr(callbacks, "inheritable_handlers", (_LISTENER,)):
        callbacks.handlers = [_LISTENER, *callbacks.handlers]
        callbacks.inheritable_handlers = [_LISTENER, *callbacks.inheritable_handlers]


def with_listener(callbacks: Any) -> Any:
    """Return the callbacks of one model call, with the listener if they did not inherit it."""
    handlers = getattr(callbacks, "handlers", callbacks or [])
    if _LISTENER in handlers:
        return callbacks
    if callbacks is None or isinstance(callbacks, list):
        return [_LISTENER, *handlers]
    callbacks = callbacks.copy()
    callbacks.handlers = [_LISTENER, *handlers]
    return callbacks
