"""A node that does harm, for the chaos test."""

import asyncio
import os
import sys
import time
from typing import TypedDict

from graphs import single_node


class Panic(BaseException):
    """As a panic in a Rust extension is."""


class Harm(TypedDict):
    do: str


async def misbehave(state: Harm) -> None:
    await asyncio.sleep(0.1)
    match state["do"]:
        case "exits":
            sys.exit(1)
        case "panics":
            raise Panic
        case "blocks":
            time.sleep(3)  # noqa: ASYNC251 - for longer than a lease
        case "crashes":
            os._exit(1)


bad = single_node(Harm, misbehave)
