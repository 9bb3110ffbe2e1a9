"""The graph `tokens`, with and without the counting of its model's calls."""

from typing import Any

from graphs import tokens

from deerflow.runtime.usage.meter import current_meter


async def counted() -> Any:
    return tokens


async def uncounted() -> Any:
    current_meter.set(None)
    return tokens
