"""The messages that a client holds, so that a snapshot can put them right."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from ag_ui import core

from deerflow.runtime.worker.resent import as_json
from deerflow.turns.reading import Entry

from .history import held_by, holder_of, last_given, was_streamed
from .messages import Shown, reasoning_id, shown_as


class Page:
    def __init__(self, history: Sequence[core.Message]) -> None:
        self.messages: dict[str, Shown] = {
            sent.id: sent.model_dump(by_alias=True, exclude_none=True)
            for sent in history
            if sent.role != "activity"  # a client keeps those through any snapshot
        }
        self._prompt_id = next((sent.id for sent in reversed(history) if sent.role == "user"), None)
        #: The task behind each message, until it has ended. A new attempt says them all again.
        self._unsettled: dict[str, str] = {}
        turn = takewhile(lambda sent: sent.role != "user", reversed(history))
        #: The task whose subgraph has each message, until it has returned them.
        self._held = {sent.id: task_id for sent in turn if (task_id := holder_of(sent))}
        self._is_outdated = False
        # What a broken stream has left, a repeat of its request streams again.
        given = last_given(history)
        tail = takewhile(lambda sent: sent is not given, reversed(history))
        left = [sent.id for sent in tail if was_streamed(sent) and not sent.subagent_run_id]
        self.withdraw(*left, *map(reasoning_id, left))

    def add(self, message: Shown, subagent_id: str | None, task_id: str | None = None) -> Shown:
        """Return the message as it is kept, which may be one that was added before."""
        if message["id"] not in self.messages:
            owner = {"subagentRunId": subagent_id} if subagent_id else {}
            self.messages[message["id"]] = message | owner
            if task_id:
                self._unsettled[message["id"]] = task_id
        return self.messages[message["id"]]

    def hold(self, message_id: str, task_id: str) -> None:
        self._held[message_id] = self._held[reasoning_id(message_id)] = task_id

    def settle(self, task_id: str) -> None:
        self._held = {key: task for key, task in self._held.items() if task != task_id}
        self._unsettled = {key: task for key, task in self._unsettled.items() if task != task_id}

    def withdraw(self, *message_ids: str) -> None:
        for message_id in message_ids:
            self._unsettled.pop(message_id, None)
            self._is_outdated |= self.messages.pop(message_id, None) is not None

    def withdraw_unsettled(self) -> None:
        self.withdraw(*self._unsettled)

    def correction(self) -> Iterator[core.BaseEvent]:
        """Yield a snapshot if something has been withdrawn. AG-UI has no other way to say so."""
        if self._is_outdated:
            self._is_outdated = False
            yield _snapshot(list(self.messages.values()))

    def closing(
        self, stored: Sequence[Entry], *, has_failed: bool, is_paused: bool
    ) -> Iterator[core.BaseEvent]:
        """Yield the thread's conversation. What subagents have said stays where it is, and so do
        the finished steps of a paused subgraph, which the thread gets only when that returns."""
        final = {m["id"]: m for entry in stored for m in shown_as(entry.message, entry.id)}
        if has_failed:
            self.withdraw_unsettled()
        if not final or (has_failed and self._prompt_id and self._prompt_id not in final):
            yield from self.correction()  # the graph keeps no messages, or never got the prompt
            return
        after: dict[str | None, list[Shown]] = {}
        anchor = None
        for key, message in self.messages.items():
            if key in final:
                anchor = key
            elif "subagentRunId" in message:
                after.setdefault(anchor, []).append(message)
            elif is_paused and key in self._held and key not in self._unsettled:
                marked = message | {"metadata": held_by(self._held[key])}
                after.setdefault(anchor, []).append(marked)
        messages = after.get(None, [])
        for key, message in final.items():
            messages += [message, *after.get(key, ())]
        # A client keeps the order of the messages that it has, and puts the others at the end.
        ids = {message["id"] for message in messages}
        held = [key for key in self.messages if key in ids]
        if (
            size := next((i for i, k in enumerate(held) if k != messages[i]["id"]), None)
        ) is not None:
            yield _snapshot(messages[:size])
        yield _snapshot(messages)


def _snapshot(messages: list[Shown]) -> core.BaseEvent:
    return core.MessagesSnapshotEvent(messages=as_json(messages))
