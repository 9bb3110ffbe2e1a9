"""Many replies at once, each at a real model's pace: how late do the tokens arrive?"""

import asyncio
import gc
import re
import statistics
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from urllib.parse import urlsplit

import orjson
import uvloop

from benchmarks.client import Http
from benchmarks.errors import expect
from benchmarks.lab import Lab
from benchmarks.postgres import REPORT_SECONDS
from benchmarks.results import OURS_POSTGRES
from benchmarks.servers import Worker
from benchmarks.timing import Figures, percentile

#: A server holds a crowd if 99% of the tokens are no later than this.
LATE_MS = 100
_STAMP = re.compile(rb'"@(\d+\.\d{4}) "')
#: The runs of a crowd start within this time.
_RAMP_SECONDS = 2
#: A server that was suspended stores each token before it sends it, until it has renewed its lease.
_RENEWAL_SECONDS = 2.2
_ROOM = {"DEERFLOW_SERVER_MAX_CONCURRENT_RUNS": "10000"}


async def on_server(lab: Lab, name: str) -> Figures:
    """Find the largest crowd that the server holds. The servers take turns at each size."""
    step = lab.settings.crowd_step
    async with lab.serve(name, **_ROOM) as http:
        figures = await _costs(lab, http)
        async with lab.shared():
            await http.server.start()
        figures["held"] = 0
        for count in range(step, lab.settings.crowd_limit + 1, step):
            # The median, since a crowd lasts too short a time to average over full collections.
            rounds = [await _round(lab, http, count) for _ in range(lab.settings.crowd_rounds)]
            figures[f"late_{count}_ms"] = late = statistics.median(rounds)
            if late > LATE_MS:
                break
            figures["held"] = count
    return figures


async def _round(lab: Lab, http: Http, count: int) -> float:
    async with lab.alone(http):
        await asyncio.sleep(_RENEWAL_SECONDS if http.server.postgres else 0)
        await _lateness(lab, http, 2, 5)  # warm-up
        return percentile(await _lateness(lab, http, count), 0.99)


async def across_processes(lab: Lab) -> Figures:
    """One process executes the runs, and another has their readers."""
    async with lab.serve(OURS_POSTGRES, DEERFLOW_SERVER_WORKER="false") as http:
        worker = Worker(http.server.folder, http.server.postgres)
        http.server.companions.append(worker)
        async with lab.shared():
            await worker.start()
        return await _costs(lab, http)


async def silent(lab: Lab, name: str) -> Figures:
    """Measure open streams whose models say nothing."""
    count, seconds = lab.settings.silent_streams, lab.settings.silent_seconds
    async with lab.serve(name, **_ROOM) as http, lab.alone(http):
        await _lateness(lab, http, 2, 5)
        before = http.server.resident_mb()
        async with _silent_streams(http, count):
            await asyncio.sleep(2)  # for their first checkpoints
            cpu = http.cpu_ms()
            await asyncio.sleep(seconds)
            share = (http.cpu_ms() - cpu) / 1000 / seconds
            grown = http.server.resident_mb() - before
            http.server.kill()
    return {"core_percent": 100 * share, "stream_kb": 1000 * grown / count}


async def _costs(lab: Lab, http: Http) -> Figures:
    """Return what a token costs in the smallest crowd, and kill the server."""
    postgres, count = http.server.postgres, lab.settings.crowd_step
    async with lab.alone(http):
        await _lateness(lab, http, 2, 5)
        threads = await _new_threads(http, count)
        await asyncio.sleep(REPORT_SECONDS if postgres else 0)
        before, cpu = postgres and postgres.activity(), http.cpu_ms()
        late = await lab.elsewhere(
            partial(_listen, http.server.url, threads, lab.settings.crowd_tokens)
        )
        figures = {
            "token_us": 1000 * (http.cpu_ms() - cpu) / len(late),
            "late_ms": percentile(late, 0.99),
        }
        http.server.kill()
        if postgres and before:
            figures |= {f"token_{k}": n / len(late) for k, n in postgres.since(before).items()}
    return figures


async def _new_threads(http: Http, count: int) -> list[str]:
    return [(await http.open("paced", "crowd")).thread_id for _ in range(count)]


async def _lateness(lab: Lab, http: Http, count: int, tokens: int | None = None) -> list[float]:
    threads = await _new_threads(http, count)
    listen = partial(_listen, http.server.url, threads, tokens or lab.settings.crowd_tokens)
    return await lab.elsewhere(listen)


def _listen(url: str, threads: list[str], tokens: int) -> list[float]:
    """Return by how many milliseconds each token was late. The client has a process to itself."""

    async def one(thread: str, wait: float) -> list[float]:
        await asyncio.sleep(wait)
        reader, writer = await _open_stream(url, thread, tokens)
        late: dict[bytes, float] = {}
        rest = b""
        while chunk := await reader.read(2**16):
            at, rest = time.time(), rest[-24:] + chunk
            for stamp in _STAMP.findall(rest):
                late.setdefault(stamp, 1000 * (at - float(stamp)))
        writer.close()
        expect(len(late) == tokens, f"{len(late)} tokens instead of {tokens}")
        return [*late.values()]

    async def everyone() -> list[list[float]]:
        ramp = _RAMP_SECONDS * min(1, tokens / 100) / len(threads)
        return await asyncio.gather(*(one(t, n * ramp) for n, t in enumerate(threads)))

    gc.freeze()
    return [each for stream in uvloop.run(everyone()) for each in stream]


async def _open_stream(
    url: str, thread: str, tokens: int, silence: float = 0
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """It is a bare socket, since an HTTP client would take much of the other core."""
    address = urlsplit(url)
    given = {"messages": [["user", "Speak"]], "count": tokens, "pause": silence}
    run = {"assistant_id": "paced", "input": given, "stream_mode": ["messages-tuple"]}
    body = orjson.dumps(run)
    head = (
        f"POST /threads/{thread}/runs/stream HTTP/1.1\r\nHost: {address.netloc}\r\n"
        f"Connection: close\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    )
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    writer.write(f"{head}\r\n\r\n".encode() + body)
    return reader, writer


@asynccontextmanager
async def _silent_streams(http: Http, count: int) -> AsyncIterator[None]:
    streams = []
    try:
        for thread in await _new_threads(http, count):
            streams.append(stream := await _open_stream(http.server.url, thread, 1, silence=3600))
            await stream[0].readuntil(b"event: metadata")
        yield
    finally:
        for _, writer in streams:
            writer.close()
