"""The whole conversation, as rows for people to read."""

import re
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ChatMessage, ToolMessage

from deerflow.errors import NotFoundError
from deerflow.persistence.database import Database
from deerflow.persistence.failures import Failure, failures_after
from deerflow.turns.approvals import review_of
from deerflow.turns.blocks import blocks_of
from deerflow.turns.events import turn_error
from deerflow.turns.messages import is_compaction_marker, is_cut_off, is_note, marks_of, outcome_of
from deerflow.turns.reading import Entry, MessageReader, Position

Row = dict[str, Any]

_ROLES = {"human": "user", "user": "user", "ai": "assistant", "assistant": "assistant"}
_SHOWN_MARKS = ("kind", "sender", "snapshot_checkpoint_id")
_CURSOR = re.compile(r"@([\w-]{0,100}):(\d{1,9}):(.+)", re.DOTALL | re.ASCII)
#: A batch has this many more messages than its page, for those that are not shown.
_SPARE = 4
_SCAN = 200
_MAX_BATCH = 1000
_MAX_HINTS = 64


@dataclass(frozen=True, slots=True)
class Page:
    #: Oldest first.
    rows: list[Row]
    #: The cursor of the page before this one, if there is any.
    before: str | None


@dataclass(frozen=True, slots=True)
class Transcript:
    reader: MessageReader
    database: Database
    #: Whether a compaction marker is a row even where the messages behind it are shown.
    markers: bool = False
    #: Whether rows have their reasoning and media, which may be large.
    blocks: bool = False

    async def page(self, limit: int, before: str | None = None) -> Page:
        """`before` is a row's id, or a page's cursor: that and a hint of where to find it."""
        size = min(limit + _SPARE, _MAX_BATCH)
        if before is None:
            return await self._take(self.backward(size=size), limit)
        hint = self._hints().get(before)
        if cursor := _CURSOR.fullmatch(before):
            hint, before = Position(cursor[1] or None, int(cursor[2])), cursor[3]
        if hint and (hint.snapshot_id is None or await self.reader.has(hint.snapshot_id)):
            rows = self.backward(hint, size)
            async for row, position in rows:
                if row["id"] == before:
                    return await self._take(rows, limit)
                if position != hint:
                    break
        rows = self.backward(size=max(size, _SCAN))
        async for row, _ in rows:
            if row["id"] == before:
                return await self._take(rows, limit)
        raise NotFoundError("Message", before)

    async def backward(
        self, start: Position | None = None, size: int = _SCAN
    ) -> AsyncIterator[tuple[Row, Position]]:
        """Yield each row, newest first, with a position from which it is soon yielded again."""
        results: list[Entry] = []  # a failure comes after its message's tool results
        async for batch in self.reader.backward(start, size):
            failures = await self._failures([entry.id for entry in batch])
            for entry in batch:
                results.append(entry)
                if not isinstance(entry.message, ToolMessage):
                    for found in self._rows(results, failures.get(entry.id, [])):
                        yield found
                    results = []
        for found in self._rows(results, []) + self._rows([], await self._first_failures()):
            yield found

    async def _take(self, rows: AsyncIterator[tuple[Row, Position]], limit: int) -> Page:
        taken: list[tuple[Row, Position]] = []
        cursor = None
        async for found in rows:
            if len(taken) == limit:
                cursor = self._cursor(*taken[-1])
                break
            taken.append(found)
        return Page([row for row, _ in reversed(taken)], cursor)

    def _cursor(self, row: Row, position: Position) -> str:
        hints = self._hints()
        if len(hints) >= _MAX_HINTS:
            del hints[next(iter(hints))]
        hints[row["id"]] = position
        return f"@{position.snapshot_id or ''}:{position.end}:{row['id']}"

    def _hints(self) -> dict[str, Position]:
        """Where recent pages began, for clients that page by the id of their oldest row."""
        derived = self.database.spaces[self.reader.thread.thread_id].derived
        hints: dict[str, Position] = derived.setdefault("transcript", {})
        return hints

    def _rows(self, entries: list[Entry], failures: list[Failure]) -> list[tuple[Row, Position]]:
        at = Position(entries[0].snapshot_id, entries[0].index + 1) if entries else Position(end=0)
        rows = [self._failure_row(*failure) for failure in reversed(failures)]
        shown = (
            entry
            for entry in entries
            if self.markers or entry.is_dead_end or not is_compaction_marker(entry.message)
        )
        return [(row, at) for row in (*rows, *map(self._row_of, shown)) if row]

    def _row_of(self, entry: Entry) -> Row | None:
        row = _row_of(entry)
        return row | {"blocks": blocks_of(entry.message)} if row and self.blocks else row

    def _failure_row(self, run_id: str, error: Mapping[str, Any]) -> Row:
        failure = turn_error(error, self.reader.thread.thread_id, run_id)
        row = _row(f"failure-{run_id}", "assistant", failure["message"] or failure["type"])
        return row | {"error": True, "failure": failure}

    async def _first_failures(self) -> list[Failure]:
        return (await self._failures([""])).get("", [])

    async def _failures(self, ids: list[str]) -> dict[str, list[Failure]]:
        thread_id = self.reader.thread.thread_id
        return await self.database.aread(lambda t: failures_after(t, thread_id, ids))


def _row_of(entry: Entry) -> Row | None:
    message = entry.message
    role = "tool" if isinstance(message, ToolMessage) else _role_of(message)
    if role is None:
        return None
    row = _row(entry.id, role, str(message.text))
    row["note"] = is_note(message) or is_compaction_marker(message)
    row["cut_off"] = is_cut_off(message)
    row |= {key: value for key, value in marks_of(message).items() if key in _SHOWN_MARKS}
    if row.get("kind") == "mail":
        row |= _mail(row["text"], marks_of(message))
    if isinstance(message, AIMessage):
        row["calls"] = [
            {"id": call["id"], "name": call["name"], "args": call["args"]}
            for call in (*message.tool_calls, *message.invalid_tool_calls)
        ]
    if isinstance(message, ToolMessage):
        outcome = outcome_of(message)
        row |= {"tool_result": True, "tool_call_id": message.tool_call_id, "name": message.name}
        row |= {"out": outcome.out, "exit": outcome.exit, "truncated": outcome.truncated}
        if review := review_of(message):
            row["review"] = review
    return row


def _mail(text: str, marks: Mapping[str, Any]) -> Row:
    """The model gets mail inside a frame. People get only what its sender wrote."""
    match marks.get("body"):
        case [int(start), int(end)]:
            text = text[start:end]
    return {"text": text, "mail": {k: v for k, v in marks.items() if k not in ("kind", "body")}}


def _role_of(message: BaseMessage) -> str | None:
    if isinstance(message, AIMessage):  # a chunk has a type of its own
        return "assistant"
    return _ROLES.get(message.role if isinstance(message, ChatMessage) else message.type)


def _row(row_id: str, role: str, text: str) -> Row:
    flags = dict.fromkeys(("note", "tool_result", "error", "cut_off"), False)
    return {"id": row_id, "role": role, "text": text, **flags, "calls": []}
