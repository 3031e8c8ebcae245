"""The `yield from` that async generators lack. It loads no other part of the guard."""

from __future__ import annotations

import sys
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractContextManager
from typing import Any

AsyncItems = AsyncGenerator[Any, Any]


def relaying(
    opening: Callable[..., AbstractContextManager[AsyncItems]],
) -> Callable[..., AsyncItems]:
    """Make an async generator function that does `with opening(...) as items: yield from items`."""

    async def relay(*args: Any, **kwargs: Any) -> AsyncItems:
        with opening(*args, **kwargs) as items:
            resume, value = first_step(items), None
            while True:
                try:
                    item = await resume(value)
                except StopAsyncIteration:
                    break
                try:
                    resume, value = items.asend, (yield item)
                except BaseException as error:
                    # An event loop that is ending may cut `aclose` short, with a warning.
                    resume, value = items.athrow, error

    return relay


def first_step(items: AsyncItems) -> Callable[[Any], Any]:
    """Return `items.asend`, for a generator that its caller will close.

    A loop that ends closes all the generators that it knows of at once, and would get in the way.
    """

    def start(value: Any) -> Any:
        hooks = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(firstiter=None)
        try:
            return items.asend(value)
        finally:
            sys.set_asyncgen_hooks(*hooks)

    return start
