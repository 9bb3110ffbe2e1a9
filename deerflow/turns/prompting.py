"""The input of a new turn, and of one that is tried again."""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage
from langgraph.graph import START
from langgraph.types import Overwrite

from deerflow.errors import ConflictError
from deerflow.persistence.journal import Step
from deerflow.persistence.thread_keys import ThreadKey
from deerflow.persistence.thread_meta import rows as thread_rows
from deerflow.persistence.transaction import Transaction
from deerflow.runtime.checkpoint_state import thread_config
from deerflow.runtime.checkpoint_state.channels import Graph
from deerflow.turns import messages
from deerflow.turns.ancestry import start_of_turn
from deerflow.turns.blocks import with_text
from deerflow.turns.closing import appends, missing_results
from deerflow.turns.reading import CHANNEL, Entry, MessageReader, as_message


@dataclass(frozen=True, slots=True)
class Plan:
    text: str
    #: What to write to `messages`.
    write: Any
    #: The checkpoint to fork from. None goes on from the latest.
    checkpoint_id: str | None = None
    #: Whether it is right only for the state that it was made from.
    depends_on_state: bool = True
    #: The other keys of the input.
    others: dict[str, Any] = field(default_factory=dict)
    #: The id of the prompt that a retry replaces.
    replaces: str | None = None

    @property
    def input(self) -> dict[str, Any]:
        return self.others | {CHANNEL: self.write}


async def plan_turn(reader: MessageReader, graph: Graph | None, text: str) -> Plan:
    """Without `graph`, which is broken, the run will fail anyway."""
    return await plan_addition(reader, graph, [_plain(messages.prompt(text))], text)


async def plan_addition(
    reader: MessageReader, graph: Graph | None, new: list[Any], text: str = ""
) -> Plan:
    """Add messages at the end, after a result for each call that an earlier turn left open."""
    last = await _last_exchange(reader)
    closing = [*missing_results([entry.item for entry in last], invalid=True)]
    if graph and not appends(graph):
        return Plan(text, [*deepcopy((await reader.part(None)).items), *closing, *new])
    closing[:0] = await unstored_results(reader, last)
    return Plan(text, [*closing, *new], depends_on_state=bool(closing))


async def unstored_results(reader: MessageReader, last: list[Entry] | None = None) -> list[Any]:
    """An input drops the output of an unfinished step, such as one tool's result of two."""
    last = await _last_exchange(reader) if last is None else last
    if not (last and isinstance(last[-1].message, ToolMessage) and reader.latest_id):
        return []
    stored = await reader.part(reader.latest_id, slice(last[0].index, None))
    return deepcopy([entry.item for entry in last[len(stored.items) :]])


async def plan_retry(reader: MessageReader, graph: Graph | None, text: str | None) -> Plan | None:
    """Fork before the last prompt. The notes that came after it go ahead of the new one."""
    old, notes = await _last_prompt_and_notes(reader)
    if old is None:
        return None
    prompt: BaseMessage = messages.prompt(text or "")
    if text is None:
        prompt = old.message.model_copy(update={"id": prompt.id}, deep=True)
    else:
        prompt.content = with_text(deepcopy(old.message.content), text)
    is_plain = not isinstance(old.item, BaseMessage)
    added = [*deepcopy(notes), _plain(prompt) if is_plain else prompt]
    return replace(await plan_fork(reader, graph, old, added, prompt.text), replaces=old.id)


async def plan_fork(
    reader: MessageReader,
    graph: Graph | None,
    old: Entry,
    added: list[Any],
    text: str = "",
    later: Collection[str] = (),
) -> Plan:
    """Put `added` in place of the prompt `old` and all after it, whose ids are `later`."""
    earlier = (await reader.part(old.snapshot_id, slice(old.index))).items
    base_id, input_id = await start_of_turn(reader, old, later=later)
    write: Any
    if graph and not appends(graph):
        write = [*deepcopy(earlier), *added]
    elif base_id and earlier[: len(base := (await reader.part(base_id)).items)] == base:
        write = [*deepcopy(earlier[len(base) :]), *added]
    else:  # the checkpoint before the prompt is pruned, or the messages have been changed since
        write = Overwrite([*deepcopy(earlier), *added])
    others = await _other_input(reader, input_id) if input_id else {}
    return Plan(text, write, base_id, others=others)


def prompt_of(run_input: Any) -> str:
    """Return the text of the plan that this was the input of."""
    write = run_input[CHANNEL]
    return as_message((write.value if isinstance(write, Overwrite) else write)[-1]).text


def unchanged_since(seq: int, then: Step | None) -> Step:
    """Return a check that refuses a run if its thread has moved on, and that `then` precedes."""

    def check(transaction: Transaction, thread: ThreadKey) -> None:
        if then:
            then(transaction, thread)
        row = thread_rows.get(transaction, thread.thread_id)
        is_busy = row and row["status"] == "busy"  # which is refused in its own words
        if not is_busy and (thread.holder or thread.last_seq != seq):
            raise ConflictError(f"Thread {thread.thread_id} has just changed. Try again.")

    return check


async def _other_input(reader: MessageReader, checkpoint_id: str) -> dict[str, Any]:
    """Return what came with a prompt, such as the files that it asks about."""
    config = thread_config(reader.thread.thread_id, checkpoint_id)
    saved = await reader.threads.checkpointer.aget_tuple(config)
    given = saved.checkpoint["channel_values"].get(START) if saved else None
    return {k: v for k, v in given.items() if k != CHANNEL} if isinstance(given, dict) else {}


async def _last_exchange(reader: MessageReader) -> list[Entry]:
    """Return the last message that is no tool result, and the results after it."""
    entries: list[Entry] = []
    async for batch in reader.backward(size=4):
        for entry in batch:
            entries.insert(0, entry)
            if not isinstance(entry.message, ToolMessage):
                return entries
    return entries


async def _last_prompt_and_notes(reader: MessageReader) -> tuple[Entry | None, list[Any]]:
    notes: list[Any] = []
    async for batch in reader.backward():
        for entry in batch:
            if messages.is_prompt(entry.message):
                return entry, notes
            if messages.is_note(entry.message):
                notes.insert(0, entry.item)
    return None, []


def _plain(prompt: BaseMessage) -> dict[str, Any]:
    """A graph, and an authorization handler, get a prompt as they would from an SDK."""
    return {"role": "user", "content": prompt.content, "id": prompt.id}
