"""Events that code inside a graph adds to its thread's log."""

import re
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from langgraph.config import get_stream_writer

from deerflow import jsonio
from deerflow.errors import InvalidInputError
from deerflow.persistence.events import Event
from deerflow.runtime.events.names import EMITTED

_TYPE = re.compile(r"(?!turn\.|thread\.)[A-Za-z][\w.-]{0,99}", re.ASCII)

#: Stores an event for the run that the calling code belongs to. It is called on any thread.
current_sink: ContextVar[Callable[[str, Mapping[str, Any]], None] | None] = ContextVar(
    "current_sink", default=None
)


def emit(type: str, data: Mapping[str, Any] | None = None) -> None:
    """Add an event to the thread's log for good, and write it to the `custom` stream.

    Call it from a node, a tool or middleware, sync or async. It does not wait for the database.
    Outside a run of this server it only writes to the stream, as `{"type": type, **data}`.
    """
    if not _TYPE.fullmatch(type):
        raise InvalidInputError(
            f"{type!r} is no event type. Use up to 100 letters, digits, '.', '_' and '-', starting "
            "with a letter. Types that start with 'turn.' or 'thread.' are the server's."
        )
    write = get_stream_writer()
    if sink := current_sink.get():
        sink(type, data or {})
    write({**(data or {}), "type": type})


def emitted_event(type: str, data: Mapping[str, Any], run_id: str | None = None) -> Event:
    """Return the event as it is stored, for `Journal.add_event`."""
    return Event(EMITTED + type, [jsonio.dumps(data)], run_id)
