"""What Postgres spends on a turn and on a stream: behind a server, and under a load without graphs.

The load uses the server's own storage code. Without graphs, one core drives as many streams as a
hundred servers would have.
"""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack
from typing import Any

import orjson
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import empty_checkpoint

from benchmarks.conversation import Conversation
from benchmarks.errors import expect
from benchmarks.lab import Lab
from benchmarks.postgres import REPORT_SECONDS, Postgres
from benchmarks.project import corpus
from benchmarks.results import OURS_POSTGRES
from benchmarks.timing import Figures
from deerflow.checkpoint import SqlSaver
from deerflow.checkpoint.journaled import JournaledSaver
from deerflow.persistence.database import Database
from deerflow.persistence.events import Event
from deerflow.persistence.journal import Journal
from deerflow.persistence.thread_meta.base import NewThread, Summary
from deerflow.persistence.thread_meta.sql import SqlThreadMetaStore
from deerflow.persistence.write_behind import WriteBehind
from deerflow.runtime.model import Ending, Run
from deerflow.runtime.options import RunOptions
from deerflow.runtime.runs.store.sql import SqlRunStore

_TOKENS_A_SECOND = 40
_POLLS = 20


async def served_turns(lab: Lab) -> Figures:
    settings = lab.settings
    async with lab.serve(OURS_POSTGRES) as http, lab.alone(http):
        postgres = http.server.postgres
        assert postgres
        talks = [await http.open("chat", f"sizing{n}") for n in range(settings.threads)]

        async def converse(talk: Conversation, turns: int) -> None:
            for _ in range(turns):
                (await http.wait(talk.next_turn())).check()

        await asyncio.gather(*(converse(talk, 2) for talk in talks))  # warm-up
        await asyncio.sleep(REPORT_SECONDS)
        before = postgres.activity()
        await asyncio.gather(*(converse(talk, settings.sizing_turns) for talk in talks))
        http.server.kill()
        return _each("turn", postgres, before, settings.threads * settings.sizing_turns)


async def without_graphs(lab: Lab) -> Figures:
    assert lab.postgres
    settings, figures = lab.settings, Figures()
    async with lab.alone():
        with lab.postgres.new_database() as postgres:
            figures |= await _turns(postgres, settings.threads, 3 * settings.sizing_turns)
        with lab.postgres.new_database() as postgres:
            figures |= await _streams(postgres, settings.sizing_streams, settings.sizing_seconds)
    return figures


def _each(name: str, postgres: Postgres, before: Figures, count: float) -> Figures:
    return {f"{name}_{key}": total / count for key, total in postgres.since(before).items()}


async def _start(store: SqlRunStore, thread_id: str, prompt: str) -> tuple[Run, Journal]:
    options = RunOptions.model_validate({"input": {"messages": [["user", prompt]]}})
    run = Run(str(uuid.uuid4()), thread_id, "load", "load", options)
    started = (await store.admit(run, NewThread(thread_id), start=True)).started
    assert started
    return started, store.new_journal(started)


async def _turns(postgres: Postgres, threads: int, turns: int) -> Figures:
    async def converse(database: Database, thread_id: str) -> None:
        store, saver, messages = SqlRunStore(database), SqlSaver(database), list[Any]()
        config = RunnableConfig(configurable={"thread_id": thread_id, "checkpoint_ns": ""})
        for turn in range(turns):
            prompt = corpus.prose(f"{thread_id}:{turn}", 200)
            await SqlThreadMetaStore(database).get(thread_id)
            await saver.aget_metadata(config)
            run, journal = await _start(store, thread_id, prompt)
            await _steps(JournaledSaver(saver, journal), config, messages, prompt)
            journal.add_event(Event("run.result", [b"{}"], run.run_id, keep=120))
            summary = Summary("idle", {}, {}, False, None)
            await store.end(run, Ending("success", summary=summary), journal)

    Database(postgres.url).close()
    before, start = postgres.activity(), time.perf_counter()
    with Database(postgres.url) as database:
        await asyncio.gather(*(converse(database, str(uuid.uuid4())) for _ in range(threads)))
    rate = threads * turns / (time.perf_counter() - start)
    return {"turns_per_s": rate} | _each("turn", postgres, before, threads * turns)


async def _steps(
    saver: JournaledSaver, config: RunnableConfig, messages: list[Any], prompt: str
) -> None:
    """Store the three checkpoints and two writes that LangGraph makes for a graph of one node."""
    latest = await saver.latest()
    at = latest.record.place.config() if latest else config
    reply = AIMessage(corpus.reply(prompt, len(messages)), id=str(uuid.uuid4()))
    for step, message in enumerate([None, HumanMessage(prompt, id=str(uuid.uuid4())), reply]):
        if message:
            await saver.aput_writes(at, [("messages", [message])], str(uuid.uuid4()))
            messages.append(message)
        checkpoint = empty_checkpoint()
        checkpoint["channel_values"] = {"messages": [*messages]}
        versions = checkpoint["channel_versions"] = {"messages": len(messages)}
        at = await saver.aput(at, checkpoint, {"source": "loop", "step": step}, versions)


async def _streams(postgres: Postgres, count: int, seconds: int) -> Figures:
    """Each stream's second is one event with the bytes of its tokens, which spares the client."""
    texts = [_one_second(str(n)) for n in range(100)]
    with Database(postgres.url) as database, ExitStack() as stack:
        store, runs = SqlRunStore(database), list[tuple[Run, Journal]]()
        for part in _in_parts(count):
            runs += await asyncio.gather(*(_start(store, str(uuid.uuid4()), "Speak") for _ in part))
        for _, journal in runs:
            stack.enter_context(journal.sending())
        await asyncio.sleep(REPORT_SECONDS)
        before, start = postgres.activity(), time.perf_counter()
        for second in range(seconds):
            for n, (run, journal) in enumerate(runs):
                data = texts[(n + second) % len(texts)]
                event = Event("messages", [data], run.run_id, keep=0, is_loose=True)
                expect(journal.send_event(event), "an event had to wait")
            WriteBehind(store.events).store_if_due()
            while any(j.numbers and j.numbers.unstored for _, j in runs):  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        rate = count * seconds / (time.perf_counter() - start)
        figures = {"streams_per_s": rate} | _each("stream", postgres, before, count * seconds)
        figures["poll_ms"] = await _cpu_ms(postgres, lambda: _poll(store), _POLLS)
        for part in _in_parts(count):
            await asyncio.gather(
                *(store.end(runs[n][0], Ending("success"), runs[n][1]) for n in part)
            )
        before = postgres.activity()
        await store.events.expire()
        postgres.vacuum()
    return figures | _each("cleanup", postgres, before, count * seconds)


async def _poll(store: SqlRunStore) -> None:
    """The reads of live runs that each process makes five times in a lease."""
    await store.cancelled_runs()
    await store.holds.current(apart_from=[0])
    await store.database.aread(store.startable_threads)


async def _cpu_ms(postgres: Postgres, action: Callable[[], Awaitable[None]], times: int) -> float:
    before = postgres.activity()
    for _ in range(times):
        await action()
    return postgres.since(before).get("cpu_ms", 0) / times


def _in_parts(count: int) -> Iterator[range]:
    return (range(start, min(start + 50, count)) for start in range(0, count, 50))


def _one_second(seed: str) -> bytes:
    ids = {name: str(uuid.uuid4()) for name in ("id", "thread_id", "run_id", "assistant_id", "ns")}
    texts = corpus.token_texts(seed, _TOKENS_A_SECOND)
    chunks = (AIMessageChunk(content=text, id=ids["id"]) for text in texts)
    return b"".join(orjson.dumps([n * 25, c.model_dump(), ids]) for n, c in enumerate(chunks))
