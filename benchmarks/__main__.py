"""Measure this server and its peers, and print each target as met or missed."""

import argparse
import os
import platform
import sqlite3
import sys
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import psutil
import uvloop

from benchmarks import plot, report
from benchmarks.errors import SetupError
from benchmarks.lab import Lab
from benchmarks.options import add_subset, new_parser
from benchmarks.plan import SCENARIOS, all_jobs, run_jobs
from benchmarks.results import FLOOR, Results
from benchmarks.servers import SERVERS
from benchmarks.settings import QUICK, Settings
from benchmarks.virtualenvs import PACKAGES


def main() -> int:
    parser = new_parser("benchmarks", __doc__)
    add_subset(parser, "--only", SCENARIOS)
    add_subset(parser, "--servers", [*SERVERS, FLOOR])
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to try the harness")
    for flag, default, text in [
        ("--json", "build/benchmark.json", "where the raw figures go (default: %(default)s)"),
        ("--plot", "build/performance.svg", "where the plot goes (default: %(default)s)"),
        ("--report", None, "measure nothing: print and plot the figures of an earlier run"),
    ]:
        parser.add_argument(flag, type=Path, default=default, metavar="FILE", help=text)
    arguments = parser.parse_args()
    if arguments.plot.suffix not in (".svg", ".png"):
        parser.error("--plot must end in .svg or .png")

    if arguments.report:
        try:
            results = Results.load(arguments.report)
        except (OSError, ValueError, TypeError) as error:
            parser.error(f"--report: {arguments.report} is not the JSON of a run: {error}")
    else:
        results = _measure(arguments)
    print(report.render(results))
    arguments.plot.parent.mkdir(parents=True, exist_ok=True)
    plot.draw(results, arguments.plot)
    print(f"Figures: {arguments.report or arguments.json}\nPlot: {arguments.plot}", file=sys.stderr)
    return 1 if results.errors else 0


def _measure(arguments: argparse.Namespace) -> Results:
    settings = QUICK if arguments.quick else Settings()
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    with Lab(settings, arguments.scratch, arguments.postgres) as lab:
        jobs = [
            job
            for job in all_jobs(lab)
            if job.scenario in arguments.only and job.server in arguments.servers
        ]
        if not jobs:
            sys.exit("None of those scenarios runs on those servers")
        results = Results(asdict(settings), _machine())
        for server in dict.fromkeys(job.server for job in jobs):
            try:
                lab.prepare(server)
            except SetupError as error:
                print(f"Going on without {server}. {error}", file=sys.stderr)
                results.errors[server] = str(error)
                continue
            if server in PACKAGES:
                results.machine += f", {PACKAGES[server][0].replace('==', ' ')}"
        if lab.postgres_description:
            results.machine += f", {lab.postgres_description}"
        jobs = [job for job in jobs if job.server not in results.errors]
        results.save(arguments.json)
        uvloop.run(run_jobs(lab, jobs, results, lambda: results.save(arguments.json)))
    return results


def _machine() -> str:
    return (
        f"{os.cpu_count()} cores ({platform.machine()}, load {os.getloadavg()[0]:.1f} at the "
        f"start), {psutil.virtual_memory().total / 2**30:.0f} GB, "
        f"Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}, "
        f"langgraph {version('langgraph')}"
    )


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
