"""`deerflow threads`: what the inspector finds, as tables or JSON."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from deerflow.maintenance.inspection import Document, Inspector, newest_threads
from deerflow_cli.context import CommandContext
from deerflow_cli.terminal import complain, count, paragraph, print_table, say, size

_PREVIEW = 160


def list_threads(
    context: CommandContext, *, mode: str | None, status: str | None, limit: int, as_json: bool
) -> None:
    with context.read_only() as database, database.snapshot() as transaction:
        overviews = (
            Inspector(transaction, thread_id, context.serde).overview()
            for thread_id in newest_threads(transaction, status=status)
        )
        found = list(islice((row for row in overviews if mode in (None, row["mode"])), limit + 1))
    if as_json:
        _print_json(found[:limit])
    else:
        print_threads(found[:limit])
    if len(found) > limit:
        complain(f"These are the newest {limit:,}. Raise --limit for more.")


def print_threads(threads: list[Document]) -> None:
    keys = ("thread_id", "graph_id", "status", "mode", "checkpoints")
    print_table(
        ["THREAD", "GRAPH", "STATUS", "MODE", "CHECKPOINTS", "SIZE", "UPDATED"],
        [(*map(row.get, keys), size(row["bytes"]), _time(row["updated_at"])) for row in threads],
    )


def show(
    context: CommandContext, thread_id: str, ns: str, checkpoint_id: str | None, *, as_json: bool
) -> None:
    with _inspecting(context, thread_id) as inspector:
        thread, state = inspector.overview(), inspector.state(ns, checkpoint_id)
    if as_json:
        return _print_json(thread | {"state": state})
    print_threads([thread])
    if thread["metadata"]:
        paragraph(f"Metadata: {_preview(thread['metadata'])}")
    if state is None:
        return paragraph("The thread has no checkpoints.")
    paragraph(f"Checkpoint {state['checkpoint_id']}, step {state['metadata'].get('step')}")
    for name, value in state["values"].items():
        _print_value(name, value)
    for name, channel in state["unmerged"].items():
        if channel["base"] is not None:
            _print_value(f"{name}, before its unmerged writes", channel["base"])
        _print_value(f"{name}, writes that only the graph's reducer can merge", channel["writes"])
    if state["interrupts"]:
        _print_value("Pending interrupts", state["interrupts"])
    if state["namespaces"]:
        _print_value("Subgraph namespaces, for --ns", state["namespaces"])
    return None


def history(context: CommandContext, thread_id: str, ns: str, limit: int, *, as_json: bool) -> None:
    with _inspecting(context, thread_id) as inspector:
        found = inspector.history(ns, limit + 1)
    if as_json:
        _print_json(found[:limit])
    else:
        print_table(
            ["CHECKPOINT", "STEP", "SOURCE", "CREATED", "BRANCHES FROM", "WRITES"],
            [
                (
                    row["checkpoint_id"],
                    row["metadata"].get("step"),
                    row["metadata"].get("source"),
                    _time(row["created_at"]),
                    None if older.get("checkpoint_id") == row["parent_id"] else row["parent_id"],
                    ", ".join(row["writes"]) or None,
                )
                for row, older in zip(found[:limit], [*found[1:], {}], strict=False)
            ],
        )
    if len(found) > limit:
        complain(f"These are the newest {limit:,}. Raise --limit for more.")


def diff(
    context: CommandContext,
    thread_id: str,
    ns: str,
    old: str | None,
    new: str | None,
    *,
    as_json: bool,
) -> None:
    with _inspecting(context, thread_id) as inspector:
        found = inspector.diff(ns, old, new)
    if as_json:
        return _print_json(found)
    say(f"From {found['from'] or 'nothing'} to {found['to']}")
    if found["unmerged"]:
        say(f"Compared as stored, with writes not yet merged: {', '.join(found['unmerged'])}")
    for change in found["changes"]:
        sign, style = ("+", "green") if change["change"] == "added" else ("-", "red")
        name, *steps = change["path"]
        path = name + "".join(f"[{step!r}]" for step in steps)
        say(f"{sign} {path}: {_preview(change['value'])}", style)
    return say(count(len(found["changes"]), "change"))


@contextmanager
def _inspecting(context: CommandContext, thread_id: str) -> Iterator[Inspector]:
    with context.read_only() as database, database.snapshot() as transaction:
        yield Inspector(transaction, thread_id, context.serde)


def _print_json(document: object) -> None:
    print(json.dumps(document, indent=2))  # as ASCII, so that it holds no control character


def _print_value(name: str, value: Any) -> None:
    if isinstance(value, list) and value:
        say(f"{name}:", "bold")
        for index, item in enumerate(value):
            say(f"  {index}  {_preview(item)}")
    else:
        say(f"{name}: {_preview(value)}")


def _preview(value: Any) -> str:
    match value:
        case {"type": str(kind), "content": _, "tool_calls": [_, *_] as calls}:
            text = f"{kind}: {value['content']} [calls {_preview([c['name'] for c in calls])}]"
        case {"type": str(kind), "content": str(content)}:
            text = f"{kind}: {content}"
        case _:
            text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _PREVIEW else f"{text[:_PREVIEW]}… ({len(text):,} characters)"


def _time(moment: str | None) -> str | None:
    return moment and f"{moment[:19]}Z"
