"""The interrupts of a step, and all that has followed from their answers.

LangGraph keeps one list of answers for each task, and replays it. Our rows of writes are never
changed, so they also tell what a task had when it asked, and what it has done since.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import sqlalchemy as sa
from langgraph.checkpoint.base import WRITES_IDX_MAP
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, RESUME

from deerflow.checkpoint import rows
from deerflow.checkpoint.records import NULL_TASK_ID, Place, Saved, WriteBatch
from deerflow.persistence.tables import checkpoints, writes
from deerflow.persistence.thread_keys import ThreadKey, require_thread
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values.decoding import build
from deerflow.persistence.values.nodes import Node
from deerflow.persistence.values.objects import load
from deerflow.persistence.values.space import SpaceCache

_c, _w = checkpoints.c, writes.c


class _Write(NamedTuple):
    """A row of writes, without its values but for its interrupts and its answers."""

    position: int
    run_id: str | None
    task_id: str
    path: str
    channels: frozenset[str]
    #: The value of each interrupt, by its id.
    asked: dict[str, Any]
    answers: Any
    #: How many writes it has beside an error, interrupts and answers.
    size: int

    @property
    def is_pause(self) -> bool:
        return INTERRUPT in self.channels and self.channels <= {INTERRUPT, RESUME}

    @property
    def is_output(self) -> bool:
        return ERROR not in self.channels and not self.channels <= WRITES_IDX_MAP.keys()


class _Pause(NamedTuple):
    """A task that has asked, or has passed on the question of a subgraph or a `@task`."""

    place: Place
    write: _Write
    #: All rows of its checkpoint.
    rows: list[_Write]

    @property
    def since(self) -> list[_Write]:
        _, (position, _, task_id, *_), found = self
        return [row for row in found if row.task_id == task_id and row.position > position]


class Update(NamedTuple):
    """A row of the `update` and `goto` of commands. It repeats the writes of the one before."""

    position: int
    run_id: str | None
    #: Which of the step's such writes it has added.
    added: slice


@dataclass(slots=True)
class Question:
    id: str
    value: Any
    #: From the root graph down to the task that called `interrupt`.
    pauses: list[_Pause]
    #: Whether its subgraph has made a later checkpoint. At times nothing else is stored.
    is_passed: bool = False
    #: Whether it was asked before a fork. Its task would now ask it with another id.
    is_copy: bool = False

    @property
    def asked_by(self) -> str | None:
        """The run in which it was last asked."""
        return self.pauses[0].write.run_id

    @property
    def is_answered(self) -> bool:
        """Whether the graph would go on from here with no answer given, as it has stored one."""
        return self.is_passed or bool(self.answer)

    @property
    def is_open(self) -> bool:
        """Whether the root graph's state shows it. It does until the root's task has finished."""
        return not any(row.is_output for row in self.pauses[0].since)

    @property
    def has_finished(self) -> bool:
        """Whether the task that called `interrupt` has."""
        return any(row.is_output for row in self.pauses[-1].since)

    @property
    def answer(self) -> list[Any]:
        """The answer that the task has taken, as the only item, or no item."""
        pause = self.pauses[-1]
        longest = max((row.answers or [] for row in pause.since), key=len, default=[])
        return [*longest[len(pause.write.answers or []) :][:1]]


@dataclass(slots=True)
class Undoing:
    """Rows to leave out, so that some tasks are as they were when they asked."""

    #: By checkpoint, the positions of rows of writes.
    writes: dict[Place, set[int]] = field(default_factory=dict)
    #: By namespace, the checkpoint that is to be its latest, if any is.
    latest: dict[str, str | None] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.latest or any(self.writes.values()))

    def leave_out(self, place: Place, found: Iterable[_Write]) -> None:
        self.writes.setdefault(place, set()).update(row.position for row in found)

    def view(
        self, transaction: Transaction, spaces: SpaceCache, thread_id: str
    ) -> dict[Place, Saved | None]:
        """Return the checkpoints as they would be after `delete`, by how they are asked for."""
        view: dict[Place, Saved | None] = {}
        thread = require_thread(transaction, thread_id)
        for place, positions in self.writes.items():
            if saved := rows.read(transaction, spaces, place):
                query = sa.select(_w.position).where(_at(thread, place)).order_by(_w.position)
                pairs = zip(transaction.execute(query).scalars(), saved.batches, strict=True)
                view[place] = Saved(saved.record, [b for at, b in pairs if at not in positions])
                if place.ns:
                    view[place.at(None)] = view[place]
        return view | {Place(thread_id, ns): None for ns, kept in self.latest.items() if not kept}

    def delete(self, transaction: Transaction, thread: ThreadKey) -> None:
        for place, positions in self.writes.items():
            transaction.execute(
                sa.delete(writes).where(_at(thread, place), _w.position.in_(positions))
            )
        later = [
            sa.and_(_c.ns == ns, _c.checkpoint_id > kept if kept else sa.true())
            for ns, kept in self.latest.items()
        ]
        rows.delete_where(transaction, thread, sa.or_(sa.false(), *later))


class Step:
    """A checkpoint of the root graph, with the subgraphs that its tasks have run."""

    def __init__(
        self, transaction: Transaction, spaces: SpaceCache, serde: SerializerProtocol, place: Place
    ) -> None:
        self.place = place
        reader = _Reader(transaction, spaces, serde, place)
        own = reader.writes("", _w.checkpoint_id == place.checkpoint_id).get(place, [])
        last = {row.task_id: row for row in own if row.is_pause}
        #: False if a task's rows have been merged, as by an import, so that their order is lost.
        self.is_known = all(row.task_id in last for row in own if INTERRUPT in row.channels)
        self.questions: dict[str, Question] = {}
        for row in sorted(last.values(), key=lambda row: len(row.path)):
            for name, value in row.asked.items():
                question = self.questions.setdefault(name, Question(name, value, []))
                question.pauses.append(_Pause(place, row, own))
        #: By namespace, the id and the run of each checkpoint since this one, oldest first.
        self._inner = reader.checkpoints({row.task_id for row in own}) if last else {}
        run_id, is_fork = reader.origin_of_root()
        self._runs = {place: run_id}
        for ns in sorted(self._inner, key=lambda ns: ns.count("|")):
            self._runs |= {Place(place.thread_id, ns, at): run for at, run in self._inner[ns]}
            self._add_pauses(reader.writes(ns, _w.checkpoint_id > place.checkpoint_id))
        for question in self.questions.values():
            self._move_to_edit(question, reader)
            question.is_passed = bool(self.later(question.pauses[-1].place))
            question.is_copy = is_fork and question.pauses[-1].write.run_id is None
        self.updates: list[Update] = []
        for row in own:
            known = self.updates[-1].added.stop if self.updates else 0
            if row.task_id == NULL_TASK_ID and row.size > known:
                self.updates.append(Update(row.position, row.run_id, slice(known, row.size)))
        self._commands = [row for row in own if row.task_id == NULL_TASK_ID and row.size]
        given = [row for row in own if row.task_id == NULL_TASK_ID and RESUME in row.channels]
        #: The stored answer without an id, or None. LangGraph gives it to any task that asks.
        self.bare_answer = given[-1].answers if given else None
        #: Whether that has come after the last question, and so is not for an earlier one.
        self.has_new_answer = self.bare_answer is not None and all(
            row.position < given[-1].position for row in last.values()
        )

    def take_back(self, question: Question, undoing: Undoing) -> None:
        """Leave out the question's answer, and all that may have followed from it."""
        # A task that was stopped may have acted on an answer that it never stored.
        for place, pause, found in question.pauses[0 if question.is_answered else -1 :]:
            own = [row for row in found if row.task_id == pause.task_id]
            undoing.leave_out(
                place, (r for r in own if r.position > pause.position or not r.is_pause)
            )
            earlier = [row for row in found if row.position <= pause.position]
            known = {row.task_id for row in earlier}
            calls = [r for r in found if r.task_id not in known and f"{pause.path}, " in r.path]
            undoing.leave_out(place, calls)
            callers = {pause.task_id, *(row.task_id for row in calls)}
            runs = {self._runs.get(place), *(row.run_id for row in earlier)}
            if later := self.later(place):
                undoing.latest[place.ns] = place.checkpoint_id
            for ns, [(first, run_id), *_] in self._inner.items():
                is_called = run_id not in runs and any(each in ns for each in callers)
                if is_called or (later and ns.startswith(f"{place.ns}|") and first > later[0]):
                    undoing.latest[ns] = None

    def keep(self, question: Question, undoing: Undoing) -> None:
        """A task that fails while it replays its answers stores only those that it has reached."""
        pause = question.pauses[-1]
        longest = max((len(row.answers or ()) for row in [pause.write, *pause.since]), default=0)
        undoing.leave_out(
            pause.place, (r for r in pause.since if r.answers and len(r.answers) < longest)
        )

    def drop_updates(self, first: Update, undoing: Undoing) -> None:
        """Leave out an update and the later ones, which repeat it."""
        undoing.leave_out(self.place, (r for r in self._commands if r.position >= first.position))

    def later(self, place: Place) -> list[str]:
        """Return the checkpoints of a subgraph that follow `place`, oldest first."""
        return [at for at, _ in self._inner.get(place.ns, ()) if at > str(place.checkpoint_id)]

    def heads(self, undoing: Undoing) -> list[Place]:
        """Return this checkpoint, and the latest that `undoing` leaves of each subgraph."""
        latest = {ns: own[-1][0] for ns, own in self._inner.items()} | undoing.latest
        inner = (Place(self.place.thread_id, ns, at) for ns, at in latest.items() if at)
        return [self.place, *sorted(inner, key=lambda place: place.ns.count("|"))]

    def _move_to_edit(self, question: Question, reader: "_Reader") -> None:
        """A subgraph that was edited while it waited goes on from that edit, which must stay."""
        for level, (place, write, _) in enumerate(question.pauses):
            edits = (at for at in reversed(self.later(place)) if reader.is_edit(place.at(at)))
            if edit := next(edits, None):
                found = reader.writes(place.ns, _w.checkpoint_id == edit).get(place.at(edit), [])
                task_id = next((r.task_id for r in found if r.path == write.path), write.task_id)
                start = write._replace(position=-1, task_id=task_id, answers=None)
                question.pauses[level:] = [_Pause(place.at(edit), start, found)]
                return

    def _add_pauses(self, found: dict[Place, list[_Write]]) -> None:
        """Each task that has asked a question counts with the last time that it did."""
        newest = {
            (name, row.path): _Pause(place, row, own)
            for place, own in found.items()
            for row in own
            if row.is_pause
            for name in row.asked
            if name in self.questions
            # A subgraph that keeps its own history also has the copies that later forks have made.
            and (row.run_id or not self.questions[name].asked_by)
        }
        for name, path in sorted(newest, key=lambda key: len(key[1])):
            self.questions[name].pauses.append(newest[name, path])


class _Reader:
    def __init__(
        self, transaction: Transaction, spaces: SpaceCache, serde: SerializerProtocol, root: Place
    ) -> None:
        self._transaction, self._serde, self._root = transaction, serde, root
        self._spaces, self._space = spaces, spaces[root.thread_id]
        self._thread = require_thread(transaction, root.thread_id)

    def origin_of_root(self) -> tuple[str | None, bool]:
        """Return the run that made it, and whether it is a fork."""
        if not (found := rows.find(self._transaction, self._spaces, self._root)):
            return None, False
        return found.record.run_id, found.record.step_metadata.get("source") == "fork"

    def is_edit(self, place: Place) -> bool:
        """Whether a state update has made a subgraph's checkpoint, within this step."""
        found = rows.find(self._transaction, self._spaces, place)
        metadata = found.record.step_metadata if found else {}
        is_ours = (metadata.get("parents") or {}).get("") in (None, self._root.checkpoint_id)
        return is_ours and metadata.get("source") == "update"

    def checkpoints(self, task_ids: set[str]) -> dict[str, list[tuple[str, str | None]]]:
        """A namespace has the id of the root's task, unless its subgraph keeps its own history."""
        query = sa.select(_c.ns, _c.checkpoint_id, _c.run_id).where(
            _c.thread_key == self._thread.key,
            _c.ns > "",
            _c.checkpoint_id > self._root.checkpoint_id,
        )
        found = self._transaction.execute(query.order_by(_c.ns, _c.checkpoint_id)).all()
        return {
            ns: [(row.checkpoint_id, row.run_id) for row in own]
            for ns, own in groupby(found, lambda row: row.ns)
            if ns.partition("|")[0].partition(":")[2] in ("", *task_ids)
        }

    def writes(self, ns: str, which: sa.ColumnElement[bool]) -> dict[Place, list[_Write]]:
        query = sa.select(_w.checkpoint_id, _w.position, _w.run_id, _w.record).where(
            _w.thread_key == self._thread.key, _w.ns == ns, which
        )
        found = self._transaction.execute(query.order_by(_w.checkpoint_id, _w.position)).all()
        with rows.naming_thread(self._root.thread_id):
            return {
                Place(self._root.thread_id, ns, at): [*self._opened(ns, own)]
                for at, own in groupby(found, lambda row: row.checkpoint_id)
            }

    def _opened(self, ns: str, found: Iterable[sa.Row[*tuple[Any, ...]]]) -> Iterator[_Write]:
        transaction, thread = self._transaction, self._thread
        for at, position, run_id, data in found:
            data = thread.cipher(transaction).open(_w.record, data, ns, at)
            task_id, path, pairs, _ = WriteBatch(*self._space.open(data)[0])
            refs = {channel: ref for channel, ref in pairs if channel in (INTERRUPT, RESUME)}
            load(
                transaction, thread, self._space, [r for r in refs.values() if isinstance(r, Node)]
            )
            asked, answers = (build(refs.get(name), self._serde) for name in (INTERRUPT, RESUME))
            values = {each.id: each.value for each in asked or ()}
            size = sum(channel not in WRITES_IDX_MAP for channel, _ in pairs)
            channels = frozenset(channel for channel, _ in pairs)
            yield _Write(position, run_id, task_id, path, channels, values, answers, size)


def _at(thread: ThreadKey, place: Place) -> sa.ColumnElement[bool]:
    here = _w.ns == place.ns, _w.checkpoint_id == place.checkpoint_id
    return sa.and_(_w.thread_key == thread.key, *here)
