"""Routes whose code needs an extra. It is imported at their first request, to keep starts quick."""

import asyncio
from importlib import import_module

from deerflow.errors import MissingExtraError

_loaded: set[str] = set()


async def load_extra(module: str, what: str, extra: str) -> None:
    """Import `module` of this package off the event loop, so that its caller can import from it."""
    if module not in _loaded:
        try:
            await asyncio.to_thread(import_module, f".{module}", __package__)
        except ImportError as error:
            raise MissingExtraError(what, extra, error) from None
        _loaded.add(module)
