"""Start a server, and check what it does in crashes, in races and with bad input."""

import asyncio
import json
import signal
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import httpx

from benchmarks.errors import SetupError
from benchmarks.faults.bad_input import bad_input
from benchmarks.faults.races import disconnect, race, update_during_run
from benchmarks.faults.restarts import restart
from benchmarks.faults.suite import Suite
from benchmarks.lab import Lab
from benchmarks.options import add_subset, new_parser
from benchmarks.results import BARE
from benchmarks.servers import SERVERS, Server
from benchmarks.settings import Settings

SCENARIOS: dict[str, Callable[[Suite], Awaitable[None]]] = {
    "kill": partial(restart, signal.SIGKILL),
    "term": partial(restart, signal.SIGTERM),
    "enqueue": partial(race, "enqueue"),
    "reject": partial(race, "reject"),
    "update_state": update_during_run,
    "disconnect": disconnect,
    "bad_input": bad_input,
}


async def run_all(server: Server, names: list[str], patience: float) -> Suite:
    limits = httpx.Limits(max_keepalive_connections=0)  # no connection outlives a restart
    async with httpx.AsyncClient(timeout=60, limits=limits, trust_env=False) as http:
        suite = Suite(http, server, patience)
        for suite.scenario in names:
            try:
                async with asyncio.timeout(patience * 2 + 900):
                    if not (server.running and await suite.answers()):
                        server.kill()
                        await suite.start_server()
                    await SCENARIOS[suite.scenario](suite)
            except (SetupError, httpx.HTTPError, TimeoutError, LookupError, ValueError) as error:
                suite.report("scenario completes", False, f"{type(error).__name__}: {error}")
    return suite


def main() -> int:
    parser = new_parser("benchmarks.faults", __doc__)
    parser.add_argument(
        "--server", choices=[name for name in SERVERS if name != BARE], default="deerflow"
    )
    add_subset(parser, "--only", SCENARIOS)
    parser.add_argument(
        "--patience",
        type=float,
        default=90,
        metavar="SECONDS",
        help="time for runs to come to rest before they count as stuck (default: %(default)s)",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="where the checks go")
    arguments = parser.parse_args()

    with Lab(Settings(), arguments.scratch, arguments.postgres) as lab:
        lab.prepare(arguments.server)
        with lab.new_server(arguments.server) as server:
            checks = asyncio.run(run_all(server, arguments.only, arguments.patience)).checks
    if arguments.json:
        arguments.json.write_text(json.dumps(checks, indent=1) + "\n")
    passed = sum(check["passed"] for check in checks)
    print(f"{passed} of {len(checks)} checks passed")
    return 0 if passed == len(checks) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except SetupError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
