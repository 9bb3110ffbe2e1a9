"""A thread's title: the one that it was given, else its state's, else its first prompt."""

from collections import OrderedDict
from typing import Any

from deerflow import jsonio
from deerflow.errors import NotFoundError
from deerflow.persistence.events import EventStore
from deerflow.persistence.thread_keys import lock_existing_thread
from deerflow.persistence.thread_meta import rows
from deerflow.persistence.thread_meta.base import TITLE_KEY as TITLE_KEY
from deerflow.persistence.thread_meta.base import ThreadQuery, ThreadRecord
from deerflow.persistence.transaction import Transaction
from deerflow.runtime.threads import Thread, ThreadService, tell_of_title
from deerflow.turns.reading import MessageReader

MAX_TITLE_BYTES = 120

_MAX_REMEMBERED = 10_000


def shortened(text: str) -> str:
    """Return `text` as one line, cut on a character boundary."""
    line = " ".join(text.split(maxsplit=MAX_TITLE_BYTES)[:MAX_TITLE_BYTES])
    return line[:MAX_TITLE_BYTES].encode(errors="replace")[:MAX_TITLE_BYTES].decode(errors="ignore")


class Titles:
    """A first prompt is not stored again, so that it goes when the message does."""

    def __init__(self) -> None:
        self._first_prompts: OrderedDict[tuple[str, str], str] = OrderedDict()

    async def of(self, threads: ThreadService, thread: Thread) -> Any:
        query = ThreadQuery(ids=[thread.thread_id], value_keys=[TITLE_KEY])
        query.delta_values = threads.mode == "delta"
        found = (await threads.threads.search(query)).threads
        return await self.in_search(threads, found[0] if found else thread.record)

    async def in_search(self, threads: ThreadService, record: ThreadRecord) -> Any:
        """`record` has the value `title`, if its state has one."""
        given = record["metadata"].get(TITLE_KEY)
        if not isinstance(given, str):
            given = jsonio.loads((record.get("values") or {}).get(TITLE_KEY, b"null"))
        return given or await self.from_first_prompt(threads, record)

    async def from_first_prompt(self, threads: ThreadService, record: ThreadRecord) -> str:
        if "problem" in record:  # what is remembered may be under a key that is withdrawn
            return ""
        key = record["thread_id"], record.get("state_updated_at", record["updated_at"])
        title = self._first_prompts.get(key)
        if title is None or (not title and record["status"] == "busy"):  # a run may have added one
            try:
                prompt = await MessageReader(threads, Thread(record)).first_prompt()
            except Exception:  # noqa: BLE001 - one unreadable thread must not hide the list of all
                return ""
            title = shortened(prompt.text) if prompt else ""
        self._first_prompts[key] = title
        self._first_prompts.move_to_end(key)
        if len(self._first_prompts) > _MAX_REMEMBERED:
            self._first_prompts.popitem(last=False)
        return title


async def rename(events: EventStore, thread_id: str, patch: dict[str, Any], shown: str) -> None:
    """Merge `patch`, which has the title, into the metadata. A run may be going meanwhile."""

    def work(transaction: Transaction) -> None:
        thread = lock_existing_thread(transaction, thread_id)
        if not (thread and (row := rows.get(transaction, thread_id))):
            raise NotFoundError("Thread", thread_id)
        tell_of_title(events, transaction, thread, {TITLE_KEY: shown})
        rows.update(transaction, row, {"metadata": row["metadata"] | patch})

    await events.database.awrite(work)
