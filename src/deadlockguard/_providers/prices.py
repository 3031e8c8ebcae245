"""The price of a model call, from the user's own prices or from genai-prices, offline."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

Prices = Mapping[str, Sequence[float]]


def has_price_list() -> bool:
    return "genai_prices" in sys.modules or find_spec("genai_prices") is not None


def load() -> None:
    """Read the price list now, which takes a tenth of a second, and not in the first call."""
    cost_of(["any"], None, None)


def cost_of(
    models: Sequence[str],
    url: str | None,
    prices: Prices | None,
    read: int = 0,
    written: int = 0,
    cached: int = 0,
    cache_writes: int = 0,
) -> float | None:
    """Return US dollars, or None if no name of the model has a price.

    `read` includes the tokens that were read from a cache or written to one.
    """
    if price := _own_price(models, prices or {}):
        return (read * price[0] + written * price[1]) / 1e6
    try:
        import genai_prices
    except ImportError:
        return None
    usage = genai_prices.Usage(
        input_tokens=max(read, cached + cache_writes),
        output_tokens=written,
        cache_read_tokens=cached or None,
        cache_write_tokens=cache_writes or None,
    )
    for name, where in (place for model in models for place in _places(model, url)):
        with suppress(LookupError, ValueError):
            return float(genai_prices.calc_price(usage, name, **where).total_price)
    return None


def _own_price(models: Sequence[str], prices: Prices) -> Sequence[float] | None:
    # LiteLLM and gateways put the provider before the name, and the user may write either form.
    by_name = {model.rpartition("/")[2]: price for model, price in prices.items()}
    found = (prices.get(model) or by_name.get(model.rpartition("/")[2]) for model in models)
    return next(filter(None, found), None)


def _places(model: str, url: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the ways to look a model up, the most exact first."""
    provider, _, name = model.rpartition("/")
    if url is not None:
        yield model, {"provider_api_url": url}
    if provider:
        yield name, {"provider_id": provider}
    yield name, {}
