"""Testing a project against a real server.

Every pytest run of the environment imports this package, so its names are imported on first use.
It is no part of `deerflow`, since a project may have a package of that name.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from deerflow_testing.clients import Clients
    from deerflow_testing.comparison import assert_same_threads, thread_differences
    from deerflow_testing.process import ServerError
    from deerflow_testing.server import Server

__all__ = ["Clients", "Server", "ServerError", "assert_same_threads", "thread_differences"]

_MODULES = {
    "Clients": "clients",
    "Server": "server",
    "ServerError": "process",
    "assert_same_threads": "comparison",
    "thread_differences": "comparison",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
