"""One import: each kind in turn, where one thing's failure stops no other."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import sqlalchemy as sa

from deerflow.errors import DatabaseUnavailableError, NotFoundError, ThreadBusyError
from deerflow.moving.assistants import move_assistant
from deerflow.moving.crons import move_cron
from deerflow.moving.items import ItemMover
from deerflow.moving.records import (
    BareThread,
    Source,
    SourceChangedError,
    SourceThread,
    SourceUnavailableError,
)
from deerflow.moving.report import ASSISTANT, CRON, ITEM, THREAD
from deerflow.moving.target import Target
from deerflow.moving.threads import move_thread
from deerflow.persistence import tables
from deerflow.persistence.assistants import AssistantStore
from deerflow.persistence.store import rows as item_rows
from deerflow.persistence.transaction import Transaction

#: Takes a label and a total, if that is known, and gives a function that advances by a number.
Progress = Callable[[str, int | None], AbstractContextManager[Callable[[int], None]]]

#: The kind of a list that could not be read, whose length is not known.
LISTING = "listing"

_FATAL = (DatabaseUnavailableError, SourceUnavailableError)
_READS_OF_A_THREAD = 3
_NOT_THERE = "it is here and not in the source: it was deleted there, or did not come from there"


class Mover:
    def __init__(self, source: Source, target: Target, progress: Progress) -> None:
        self._source, self._target, self._progress = source, target, progress
        self._report = target.report
        #: By kind, a hash of each id that the source has listed, and of those that have come.
        self._listed: dict[str, set[int]] = {THREAD: set(), ASSISTANT: set(), CRON: set()}
        self._arrived: set[int] = set()

    async def move_all(self, without: Collection[str] = ()) -> None:
        """Crons come last, as they need their assistants and threads."""
        steps = {
            "assistants": self._assistants,
            "threads": self._all_threads,
            "store": self._items,
            "crons": self._crons,
        }
        for name, step in steps.items():
            if name not in without:
                with self._failing(LISTING, name):
                    await step()
        with self._failing(LISTING, "the rest"):
            await self._source.report_rest(self._report)

    async def move_threads(self, thread_ids: Sequence[str]) -> None:
        async def named() -> AsyncIterator[SourceThread | BareThread]:
            for thread_id in dict.fromkeys(thread_ids):
                with self._failing(THREAD, thread_id):
                    yield await self._source.thread(thread_id)

        await self._threads(named(), len(set(thread_ids)), are_named=True)

    @contextmanager
    def _failing(self, kind: str, name: str) -> Iterator[None]:
        try:
            yield
        except _FATAL:
            raise
        except Exception as error:  # noqa: BLE001 - it must not stop the others
            self._report.fail(kind, name, error)

    async def _all_threads(self) -> None:
        total = await self._source.count_threads()
        await self._threads(self._source.threads(), total, are_named=False)
        listed = tables.threads.c.listed == sa.true()
        await self._note_others(THREAD, sa.select(tables.threads.c.thread_id).where(listed))

    async def _threads(
        self, offered: AsyncIterator[SourceThread | BareThread], total: int, *, are_named: bool
    ) -> None:
        running: set[asyncio.Task[None]] = set()

        async def wait_for_room(room: int) -> None:
            while len(running) > room:
                done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    running.remove(task)
                    task.result()
                    advance(1)

        with self._progress("Threads", total) as advance:
            try:
                with self._failing(LISTING, "threads"):
                    async for each in offered:
                        self._listed[THREAD].add(hash(each.thread_id))
                        running.add(asyncio.create_task(self._thread(each, is_named=are_named)))
                        await wait_for_room(self._source.concurrency - 1)
                await wait_for_room(0)
            finally:
                for task in running:
                    task.cancel()
                await asyncio.gather(*running, return_exceptions=True)

    async def _thread(self, offered: SourceThread | BareThread, *, is_named: bool) -> None:
        thread_id = offered.thread_id
        with self._failing(THREAD, thread_id):
            try:
                for reads in range(_READS_OF_A_THREAD):
                    offered = await self._source.thread(thread_id) if reads else offered
                    try:
                        self._report.thread(thread_id, await move_thread(self._target, offered))
                    except SourceChangedError:
                        continue
                    self._arrived.add(hash((THREAD, thread_id)))
                    return
                self._report.skip(thread_id)
            except ThreadBusyError:
                self._report.skip(thread_id)
            except NotFoundError:
                if is_named:
                    raise
                self._report.note(THREAD, thread_id, "it was deleted in the source meanwhile")

    async def _assistants(self) -> None:
        async for offered in self._source.assistants():
            name = offered.current.assistant_id
            self._listed[ASSISTANT].add(hash(name))
            with self._failing(ASSISTANT, name):
                self._report.count(ASSISTANT, changed=await move_assistant(self._target, offered))
                self._arrived.add(hash((ASSISTANT, name)))
        if self._listed[ASSISTANT]:
            for each in await AssistantStore(self._target.database).all():
                is_listed = hash(each.assistant_id) in self._listed[ASSISTANT]
                if not is_listed and each.definition.metadata.get("created_by") != "system":
                    self._report.note(ASSISTANT, each.assistant_id, _NOT_THERE)

    async def _items(self) -> None:
        project, mover = self._target.project, ItemMover(self._target)
        with self._progress("Store items", None) as advance:
            async for page in self._source.items():
                if project and project.store.path:
                    reason = "the project has a store of its own (store.path): see --without"
                    self._report.fail(ITEM, page[0].name, reason, len(page))
                else:
                    await mover.move(page)
                advance(len(page))

        def note_others(transaction: Transaction) -> None:
            for address, name in item_rows.addresses(transaction):
                if hash(address) not in mover.seen:
                    self._report.note(ITEM, name, _NOT_THERE)

        if mover.seen:
            await self._target.database.aread(note_others)

    async def _crons(self) -> None:
        async for offered in self._source.crons():
            cron = offered.cron
            self._listed[CRON].add(hash(cron.cron_id))
            with self._failing(CRON, cron.cron_id):
                if not await self._has(ASSISTANT, cron.assistant_id):
                    self._report.fail(CRON, cron.cron_id, "its assistant has not come")
                elif cron.thread_id and not await self._has(THREAD, cron.thread_id):
                    self._report.fail(CRON, cron.cron_id, "its thread has not come")
                else:
                    self._report.count(CRON, changed=await move_cron(self._target, offered))
        if self._listed[ASSISTANT]:  # or else the source is no server, and has no crons at all
            await self._note_others(CRON, sa.select(tables.crons.c.cron_id))

    async def _has(self, kind: str, name: str) -> bool:
        """Whether it is here or, in a dry run, would be."""
        if hash((kind, name)) in self._arrived:
            return True
        store = self._target.service.threads if kind == THREAD else None
        return bool(await (store or AssistantStore(self._target.database)).get(name))

    async def _note_others(self, kind: str, ids: sa.Executable) -> None:
        """An import deletes nothing, so what users have deleted since the last one is named."""

        def work(transaction: Transaction) -> None:
            for name in transaction.execute(ids).scalars():
                if hash(name) not in self._listed[kind]:
                    self._report.note(kind, name, _NOT_THERE)

        await self._target.database.aread(work)
