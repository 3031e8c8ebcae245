"""LangChain's record of a node's run in a trace, at less cost and the same to every handler."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from typing import Any

from langchain_core.callbacks import (
    AsyncCallbackManager,
    AsyncCallbackManagerForChainRun,
    CallbackManager,
    CallbackManagerForChainRun,
)
from langchain_core.utils.uuid import uuid7

from deadlockguard.langgraph._visits import Config


def is_heard(config: Config) -> bool:
    """Whether a handler may be told of what is called with `config`."""
    callbacks = config["callbacks"]
    return callbacks is None or bool(callbacks.handlers or callbacks.inheritable_handlers)


def start(announce: Callable[..., Any], input: Any, config: Config) -> Any:
    if is_heard(config):
        return _recast(_Run, announce(input, config))
    return _unannounced(_Run, config)


async def astart(announce: Callable[..., Awaitable[Any]], input: Any, config: Config) -> Any:
    if is_heard(config):
        return _recast(_AsyncRun, await announce(input, config))
    return _unannounced(_AsyncRun, config)


def _recast(kind: type, run: Any) -> Any:
    if type(run) is kind.__base__:
        run.__class__ = kind
    return run


def _unannounced(kind: Any, config: Config) -> Any:
    callbacks, metadata = config["callbacks"], config["metadata"]
    if tags := config.get("tags"):
        callbacks.add_tags(tags)
    if "lc_versions" in metadata:  # the one key whose values LangChain merges
        callbacks.add_metadata(metadata)
        metadata = {}
    return kind(
        run_id=config.pop("run_id", None) or uuid7(),
        handlers=[],
        inheritable_handlers=[],
        inheritable_tags=callbacks.inheritable_tags,
        inheritable_metadata={**callbacks.inheritable_metadata, **metadata},
    )


def _child(kind: Any, run: Any, tag: str | None) -> Any:
    """What `get_child` makes, without merging each part into an empty one."""
    tags, metadata = run.inheritable_tags, run.inheritable_metadata
    return kind(
        [*run.inheritable_handlers],
        [*run.inheritable_handlers],
        run.run_id,
        tags=[*tags] if tag is None else [*tags, tag],
        inheritable_tags=[*tags],
        metadata={**metadata},
        inheritable_metadata={**metadata},
    )


class _Run(CallbackManagerForChainRun):
    def get_child(self, tag: str | None = None) -> Any:
        return _child(CallbackManager, self, tag)


class _AsyncRun(AsyncCallbackManagerForChainRun):
    def get_child(self, tag: str | None = None) -> Any:
        return _child(AsyncCallbackManager, self, tag)

    async def on_chain_end(self, outputs: Any, **kwargs: Any) -> None:
        """LangChain starts a task to shield this, which is of use only if a handler may suspend."""
        for handler in self.handlers:
            if not handler.run_inline or inspect.iscoroutinefunction(handler.on_chain_end):
                return await super().on_chain_end(outputs, **kwargs)
        if self.handlers:
            copy_context().run(self.get_sync().on_chain_end, outputs, **kwargs)
