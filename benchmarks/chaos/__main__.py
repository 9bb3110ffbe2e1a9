"""Drive three processes on Postgres through faults, and check that no turn is lost or doubled."""

import argparse
import asyncio
import signal
import sys
import tempfile
import time
from pathlib import Path

import aiohttp

from benchmarks.chaos.fleet import NODE_FAULTS, Fleet
from benchmarks.chaos.talkers import Crowd, Talker
from benchmarks.errors import SetupError
from benchmarks.postgres import throwaway_cluster

#: How long the work may stand still before it counts as stuck.
_PATIENCE_SECONDS = 90


async def disturb(fleet: Fleet, crowd: Crowd, turns: int, count: int) -> None:
    """Spread the faults over the turns. Each strikes while runs are under way."""
    share = turns / (count + 1)
    culprit = Talker(crowd, "bad", 0)
    faults = fleet.plan(count, lambda do: culprit.run_bad_node(do, NODE_FAULTS[do]))
    for number, (name, fault) in enumerate(faults, 1):
        start, crowd.allowed = crowd.begun, round((number + 0.5) * share)
        async with asyncio.timeout(_PATIENCE_SECONDS + share):
            while crowd.begun < (start + crowd.allowed) / 2:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        fleet.require_alive()
        print(f"after {crowd.tally['turns']} turns: {name}", flush=True)
        async with asyncio.timeout(2 * _PATIENCE_SECONDS):
            await fault()
    crowd.allowed = turns


async def drive(fleet: Fleet, arguments: argparse.Namespace) -> list[str]:
    await fleet.start()
    started, each = time.monotonic(), arguments.turns // arguments.threads
    # A stream has a heartbeat every 5 seconds, so only a frozen process is silent for longer.
    timeout = aiohttp.ClientTimeout(sock_connect=5, sock_read=8)
    async with aiohttp.ClientSession(timeout=timeout) as http:
        crowd = Crowd(http, lambda: fleet.urls)
        talkers = [Talker(crowd, f"t{n}", arguments.seed) for n in range(arguments.threads)]
        try:
            async with asyncio.timeout(None) as deadline, asyncio.TaskGroup() as tasks:
                for talker in talkers:
                    tasks.create_task(talker.talk(each))
                await disturb(fleet, crowd, each * len(talkers), arguments.faults)
                left = arguments.turns - crowd.tally["turns"]
                deadline.reschedule(asyncio.get_running_loop().time() + _PATIENCE_SECONDS + left)
            async with asyncio.timeout(_PATIENCE_SECONDS):
                found = await asyncio.gather(*(talker.problems() for talker in talkers))
        except* TimeoutError:
            raise SetupError(f"A thread is stuck, after {crowd.tally['turns']} turns") from None
        except* SetupError as errors:
            raise errors.exceptions[0] from None
    fleet.require_alive()
    counts = ", ".join(f"{count} {name}" for name, count in sorted(crowd.tally.items()))
    print(f"{arguments.faults} faults, {counts}, in {time.monotonic() - started:.0f} s")
    return [problem for problems in found for problem in problems]


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers stop too
    parser = argparse.ArgumentParser("python -m benchmarks.chaos", description=__doc__)
    for name, default in {"turns": 2000, "threads": 50, "faults": 24, "seed": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--checkpoint-mode", choices=["full", "delta"], default="full")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="where the logs should stay")
    arguments = parser.parse_args()
    if not 0 < arguments.threads <= arguments.turns:
        parser.error("--threads must be between 1 and --turns")

    scratch = Path(tempfile.gettempdir())
    with tempfile.TemporaryDirectory() as folder, throwaway_cluster(scratch) as cluster:
        home = (arguments.keep or Path(folder)).absolute()
        fleet = Fleet(home, cluster, arguments.checkpoint_mode, arguments.seed)
        try:
            problems = asyncio.run(drive(fleet, arguments))
        finally:
            fleet.kill()
    print("\n".join(problems) or "Every turn is there once and in order, and no thread is busy.")
    return 1 if problems else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except SetupError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
