"""A thread as a front end sees it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from langgraph.types import Interrupt
from starlette.requests import Request

from deerflow.runtime.checkpoint_state import thread_config
from deerflow.runtime.checkpoint_state.stored import output_of
from deerflow.runtime.checkpoint_state.summary import status_of
from deerflow.turns.approvals import answerable
from deerflow.turns.messages import is_compaction_marker
from deerflow.turns.reading import Entry, MessageReader, as_message, items_in

from ..auth.rules import access_of
from ..services import runtime_of

_BATCH = 1024


@dataclass(frozen=True, slots=True)
class View:
    """That of a thread which does not exist yet is empty."""

    reader: MessageReader | None = None
    checkpoint_id: str | None = None
    values: Mapping[str, Any] = field(default_factory=dict)
    #: The part of `values` that the graph gives out.
    output: Any = None
    #: The conversation, with what compactions have taken out of the state.
    entries: list[Entry] = field(default_factory=list)
    interrupts: tuple[Interrupt, ...] = ()
    #: The nodes that have yet to run, unless one has failed.
    next: tuple[str, ...] = ()
    #: `interrupts`, or those whose answer has led to a failure and can be replaced.
    answerable: tuple[Interrupt, ...] = ()


async def check_read(request: Request, thread_id: str) -> None:
    if access := access_of(request):
        await access.thread(thread_id, "read", may_be_new=True)


async def view_of(request: Request, thread_id: str) -> View:
    threads = runtime_of(request).threads
    thread = await threads.find(thread_id)
    await check_read(request, thread_id)  # after that, as someone else may just have made it
    if thread is None:
        return View()
    reader = MessageReader(threads, thread)
    accessor = await reader.accessor()
    state = await accessor.aget(thread_config(thread_id))
    if state.created_at is None:
        return View()
    items = items_in(state.values)
    entries = [Entry(item, as_message(item), index) for index, item in enumerate(items)]
    if any(is_compaction_marker(entry.message) for entry in entries):
        found = [entry async for batch in reader.backward(size=_BATCH) for entry in batch]
        entries = [entry for entry in reversed(found) if not is_compaction_marker(entry.message)]
    graph = accessor.graph if accessor.has_graph else None
    return View(
        reader,
        state.config["configurable"]["checkpoint_id"],
        state.values if isinstance(state.values, Mapping) else {},
        output_of(graph, state._replace(interrupts=())),
        entries,
        state.interrupts,
        () if status_of(state) == "error" else state.next,
        await answerable(accessor, state, runtime_of(request).runs.store),
    )
