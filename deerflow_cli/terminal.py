"""Text for a terminal. Whatever comes from a database is shown, and never obeyed."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from rich.console import Console
from rich.filesize import decimal as size
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn
from rich.table import Table
from rich.text import Text

__all__ = [
    "complain",
    "count",
    "paragraph",
    "print_table",
    "progress",
    "progress_bar",
    "say",
    "size",
]

T = TypeVar("T")

#: Control characters, and those that reorder or break a line.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LINES_OF_PROGRESS = 20
_WITHOUT_A_TOTAL = 10_000
_WIDTH_OF_A_PIPE = 10_000

_out, _err = Console(), Console(stderr=True)


def say(line: str = "", style: str = "") -> None:
    _out.print(_text(line, style), soft_wrap=True)


def paragraph(line: str) -> None:
    say()
    say(line)


def complain(line: str) -> None:
    _err.print(_text(line), soft_wrap=True)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Ids are there to be copied, so no cell is cut or folded."""
    table = Table(*headers, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(_text("-" if cell is None else str(cell)) for cell in row))
    Console(width=_WIDTH_OF_A_PIPE).print(table)


def progress(items: Sequence[T], label: str) -> Iterator[T]:
    with progress_bar(label, len(items)) as advance:
        for item in items:
            yield item
            advance(1)


@contextmanager
def progress_bar(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Show a bar on a terminal, and in a log a line now and then. Yields what advances it."""
    if _err.is_terminal:
        columns = SpinnerColumn(), *Progress.get_default_columns(), MofNCompleteColumn()
        console = _out if _out.is_terminal else _err
        with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
            yield partial(bar.advance, bar.add_task(label, total=total))
        return
    every = (
        _WITHOUT_A_TOTAL if total is None else max(_LINES_OF_PROGRESS, total // _LINES_OF_PROGRESS)
    )
    done = 0

    def advance(number: int) -> None:
        nonlocal done
        before, done = done, done + number
        if done // every > before // every:
            complain(f"{label}: {done:,}" + ("" if total is None else f" of {total:,}"))

    yield advance


def _text(text: str, style: str = "") -> Text:
    return Text(_UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text), style)
