"""Finding the checkpoints at which turns began and ended."""

from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass
from typing import NamedTuple

from deerflow.checkpoint import SqlSaver, rows
from deerflow.checkpoint.records import Place
from deerflow.persistence.transaction import Transaction
from deerflow.runtime.checkpoint_state import thread_config
from deerflow.runtime.checkpoint_state.gate import Saver
from deerflow.turns.reading import Entry, MessageReader

_PAGE = 32


@dataclass(frozen=True, slots=True)
class Link:
    """A checkpoint, without its values."""

    checkpoint_id: str
    parent_id: str | None
    source: str | None
    run_id: str | None


class TurnStart(NamedTuple):
    #: The last checkpoint from before the turn. None if it is pruned.
    before_id: str | None
    #: The checkpoint that holds the input with which the prompt came, if there is one.
    input_id: str | None


async def newest_first(saver: Saver, thread_id: str) -> AsyncIterator[Link]:
    """Yield the checkpoints of every branch. A parent comes after its children."""
    before = None
    while page := await _page(saver, thread_id, before):
        for link in page:
            yield link
        before = page[-1].checkpoint_id


async def start_of_turn(
    reader: MessageReader, prompt: Entry, end: str | None = None, later: Collection[str] = ()
) -> TurnStart:
    """Search the ancestors of `end`, by default the latest checkpoint.

    `later` has the ids of the prompts that follow `prompt` there.
    """
    wanted, child, found, input_id = end or reader.latest_id, None, None, None
    async for link in newest_first(reader.threads.checkpointer, reader.thread.thread_id):
        if wanted is None or link.checkpoint_id < wanted:
            break
        if link.checkpoint_id != wanted:
            continue
        if found:
            return TurnStart(link.checkpoint_id, input_id)  # a new turn is the old one's sibling
        is_within_run = child and child.source == "loop" and child.run_id == link.run_id
        if child and (link.source == "input" or not is_within_run):
            last = await reader.last_prompt(link.checkpoint_id)
            if last is None or (last.id != prompt.id and last.id not in later):
                found = link.checkpoint_id
                if link.source != "input":
                    break
                input_id = found if is_within_run else None
        wanted, child = link.parent_id, link
    return TurnStart(found, input_id)


async def _page(saver: Saver, thread_id: str, before: str | None) -> list[Link]:
    if isinstance(saver, SqlSaver):

        def work(transaction: Transaction) -> list[Link]:
            place, spaces = Place(thread_id, "", before), saver.database.spaces
            return [
                Link(
                    r.place.checkpoint_id or "",
                    r.parent_id,
                    r.step_metadata.get("source"),
                    r.run_id,
                )
                for r in rows.outlines_before(transaction, spaces, place, _PAGE)
            ]

        return await saver.database.aread(work)
    cursor = thread_config(thread_id, before) if before else None
    return [
        Link(
            saved.checkpoint["id"],
            saved.parent_config["configurable"]["checkpoint_id"] if saved.parent_config else None,
            saved.metadata.get("source"),
            saved.metadata.get("run_id"),
        )
        async for saved in saver.alist(thread_config(thread_id), before=cursor, limit=_PAGE)
    ]
