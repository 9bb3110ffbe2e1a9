"""The arguments that a person has given a tool call in place of the model's.

With `edit_notice=None`, `HumanInTheLoopMiddleware` leaves no trace of them in the messages. They
are still in the writes of the task that took the answer.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.checkpoint.serde.types import RESUME

from deerflow.checkpoint import SqlSaver, rows
from deerflow.checkpoint.records import Place
from deerflow.maintenance.inspection import Document
from deerflow.persistence.tables import writes
from deerflow.persistence.thread_keys import require_thread
from deerflow.persistence.transaction import Transaction
from deerflow.persistence.values.decoding import build
from deerflow.runtime.assembly import Runtime
from deerflow.runtime.model import Run
from deerflow.runtime.options import RunCommand, as_list
from deerflow.runtime.worker.approved_calls import edited_action
from deerflow.turns.reading import CHANNEL

_MAX_RUNS = 500
#: The key of the state in which the middleware hands a batch's edits to the tools.
_EDITS = "hitl_edited_tool_calls"


async def edits_of(runtime: Runtime, thread_id: str) -> list[Document]:
    """Return each edit with its `call_id`, and the `message_id` of that call or of its result."""
    saver = runtime.threads.checkpointer
    runs = _editing(await runtime.runs.store.page(thread_id, limit=_MAX_RUNS))
    if not (runs and isinstance(saver, SqlSaver)):
        return []

    def read(transaction: Transaction) -> dict[str | None, Mapping[str, Document]]:
        query = sa.select(writes.c.ns, writes.c.checkpoint_id).distinct()
        query = query.filter_by(thread_key=require_thread(transaction, thread_id).key)
        query = query.where(writes.c.run_id.in_(runs)).order_by(writes.c.checkpoint_id)
        places = [Place(thread_id, *at) for at in transaction.execute(query)]
        return dict(found for place in places for found in _at(transaction, saver, place))

    return [
        {"message_id": message_id, "call_id": call_id, **action}
        for message_id, actions in (await saver.database.aread(read)).items()
        for call_id, action in actions.items()
    ]


def _editing(newest_first: Sequence[Run]) -> list[str]:
    """Return the runs that were given an edit, and those that may have replaced one."""
    found, is_open = list[str](), False
    for run in reversed(newest_first):
        command = run.options.command or RunCommand()
        answers = [command.resume[name] for name in command.answered_ids] or [command.resume]
        has_edit = any(edited_action(each) for answer in answers for each in _decisions_in(answer))
        if is_open := has_edit or is_open or bool(found and run.options.checkpoint):
            found.append(run.run_id)
            is_open = bool(run.error or run.cancel)
    return found


def _at(
    transaction: Transaction, saver: SqlSaver, place: Place
) -> Iterator[tuple[str | None, Mapping[str, Document]]]:
    """Yield the id of each message that an answer has led to, with its edits by their calls."""
    found = rows.find(transaction, saver.database.spaces, place)
    if not (found and any(name == RESUME for b in found.batches() for name, _ in b.writes)):
        return
    for refs in (dict(batch.writes) for batch in found.load().batches):
        if RESUME in refs and CHANNEL in refs:
            answers, messages = (build(refs[name], saver.serde) for name in (RESUME, CHANNEL))
            for message in as_list(messages):
                if isinstance(message, AIMessage):
                    yield message.id, build(refs.get(_EDITS), saver.serde) or {}
                elif isinstance(message, ToolMessage) and (action := edited_action(answers[-1])):
                    yield message.id, {message.tool_call_id: action}


def _decisions_in(answer: Any) -> list[Any]:
    decisions = answer.get("decisions") if isinstance(answer, dict) else None
    return decisions if isinstance(decisions, list) else [answer]
