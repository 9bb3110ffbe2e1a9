"""Routes whose code needs an extra. It is imported at their first request, to keep starts quick."""

import asyncio
import threading
from importlib import import_module

from deerflow.errors import MissingExtraError

_loaded: set[str] = set()
#: Two threads that enter a circle of imports at two points get a module that is half made.
_importing = threading.Lock()


async def load_extra(module: str, what: str, extra: str) -> None:
    """Import `module` of this package off the event loop, so that its caller can import from it."""
    if module not in _loaded:
        try:
            await asyncio.to_thread(_import, module)
        except ImportError as error:
            raise MissingExtraError(what, extra, error) from None
        _loaded.add(module)


def _import(module: str) -> None:
    with _importing:
        import_module(f".{module}", __package__)
