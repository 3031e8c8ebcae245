"""Sees what a node's own code starts: model calls, tools and other graphs.

It is added to the callbacks that a node passes on, so the graph's own steps never pay for it.
"""

from __future__ import annotations

import sys
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler

from deadlockguard._core.activity import active, heartbeat
from deadlockguard._loops import live
from deadlockguard.langgraph import _compat, _subgraphs


class _Listener(BaseCallbackHandler):
    """`heartbeat` unwinds abandoned work. This goes first, so no other handler hears from that."""

    run_inline = raise_error = True

    def on_chain_start(self, *args: Any, run_id: UUID, **kwargs: Any) -> None:
        heartbeat()
        if starting := _compat.starting_graph(sys._getframe()):
            _subgraphs.adopt(run_id, *starting)
            callbacks = _compat.callbacks_of(starting[1])  # each of its nodes will listen again
            callbacks.inheritable_handlers = [
                h for h in callbacks.inheritable_handlers if h is not self
            ]

    def on_chain_end(self, *args: Any, run_id: UUID, **kwargs: Any) -> None:
        _subgraphs.release(run_id, finished=True)

    def on_chain_error(self, *args: Any, run_id: UUID, **kwargs: Any) -> None:
        _subgraphs.release(run_id)

    def on_chat_model_start(self, serialized: Any, messages: Any, **kwargs: Any) -> None:
        heartbeat()
        live.model_started(active.get(), messages[0] if messages else None)

    def on_llm_start(self, serialized: Any, prompts: Any, **kwargs: Any) -> None:
        self.on_chat_model_start(serialized, prompts)

    def on_llm_end(self, *args: Any, **kwargs: Any) -> None:
        live.model_finished(active.get())
        heartbeat()

    def on_llm_error(self, *args: Any, **kwargs: Any) -> None:
        live.model_finished(active.get())

    def _progress(self, *args: Any, **kwargs: Any) -> None:
        heartbeat()

    on_llm_new_token = on_stream_event = on_custom_event = _progress
    on_tool_start = on_tool_end = on_retriever_start = on_retriever_end = _progress


_LISTENER = _Listener()


def listen(config: Any) -> None:
    """Listen to whatever is called with `config`, whose callbacks were made for one step."""
    callbacks = config["callbacks"]
    if _LISTENER not in callbacks.inheritable_handlers:
        callbacks.handlers = [_LISTENER, *callbacks.handlers]
        callbacks.inheritable_handlers = [_LISTENER, *callbacks.inheritable_handlers]
