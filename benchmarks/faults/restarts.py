"""What survives a signal."""

import asyncio
import signal
import time
from collections import Counter

import httpx

from benchmarks.errors import SetupError
from benchmarks.faults.suite import ACTIVE, HANG_SECONDS, Suite, request, turn


async def restart(how: signal.Signals, suite: Suite) -> None:
    """End the server while it holds old turns, new turns, a running run and a queued one."""
    old = await suite.thread()
    await suite.post(f"{old}/runs/wait", request("old"))
    await asyncio.sleep(12)  # long enough for a server that saves on a timer

    running, accepted, empty = [await suite.thread() for _ in range(3)]
    recent = [await suite.thread() for _ in range(10)]
    runs = [await suite.run_to_midpoint(running, "running", 8)]
    await asyncio.gather(*(suite.post(f"{t}/runs/wait", request("recent")) for t in recent))
    runs.append(await suite.start_run(accepted, request("accepted", (2, 0))))
    if await suite.status(runs[0]) not in ACTIVE:
        raise SetupError("the run ended before the signal")

    start = time.monotonic()
    obeyed = await suite.server.stop(how)
    if how != signal.SIGKILL:
        suite.report("exits", obeyed, f"after {time.monotonic() - start:.0f} s")
    await suite.start_server()

    start = time.monotonic()
    threads = [old, running, accepted, empty, *recent]
    kept = sum([await suite.status(thread) != "missing" for thread in threads])
    suite.report("threads kept", kept == len(threads), f"{kept} of {len(threads)}")
    kept = await suite.texts(old) == turn("old")
    suite.report("turn from 12 s before kept", kept, "yes" if kept else "lost")
    kept = sum([await suite.texts(thread) == turn("recent") for thread in recent])
    suite.report("turns from just before kept", kept == len(recent), f"{kept} of {len(recent)}")

    statuses = await suite.settle([*runs, running, accepted])
    detail = f"runs {statuses[:2]}, threads {statuses[2:]} after {time.monotonic() - start:.0f} s"
    suite.report("nothing stuck", not {*ACTIVE, "busy"} & set(statuses), detail)
    texts = [await suite.texts(running), await suite.texts(accepted)]
    finished = statuses[:2] == ["success"] * 2
    suite.report("accepted runs finish", finished, str(statuses[:2]))
    doubled = [text for text, n in Counter(texts[0] + texts[1]).items() if n > 1]
    whole = not finished or texts == [turn("running"), turn("accepted")]
    suite.report("no message doubled or skipped", whole and not doubled, str(texts))

    try:
        body = request("after", multitask_strategy="enqueue")
        response = await suite.http.post(f"{running}/runs/wait", json=body, timeout=HANG_SECONDS)
        usable = (await suite.texts(running))[-3:] == turn("after")
        detail = str(response.status_code)
    except httpx.TimeoutException:
        usable, detail = False, "no answer"
    suite.report("thread takes a new turn", usable, detail)
