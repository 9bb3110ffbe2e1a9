"""The options that the benchmark and the fault test share."""

import argparse
import signal
import sys
from collections.abc import Collection
from pathlib import Path


def new_parser(program: str, description: str | None) -> argparse.ArgumentParser:
    if sys.platform != "linux":
        sys.exit("The benchmark runs on Linux only")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers stop too
    parser = argparse.ArgumentParser(f"python -m {program}", description=description)
    parser.add_argument(
        "--postgres",
        metavar="URL",
        help="a server on which databases may be created (default: a throwaway cluster)",
    )
    parser.add_argument(
        "--scratch",
        type=_folder,
        default="/var/tmp",
        metavar="FOLDER",
        help="where the databases live during the run: on a real disk (default: %(default)s)",
    )
    return parser


def add_subset(parser: argparse.ArgumentParser, flag: str, choices: Collection[str]) -> None:
    def parse(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(choices)}")
        return text.split(",")

    parser.add_argument(
        flag, type=parse, default=list(choices), metavar="NAME,...", help=", ".join(choices)
    )


def _folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return Path(text).resolve()
