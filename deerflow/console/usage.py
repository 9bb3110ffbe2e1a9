"""What each turn of a conversation has used."""

from typing import Any

from deerflow.persistence.usage import merged
from deerflow.runtime.usage.ledger import Ledger
from deerflow.turns.ancestry import newest_first
from deerflow.turns.reading import MessageReader

_MAX_RUNS = 500


async def usage_of_turns(
    reader: MessageReader, ledger: Ledger, oldest: str
) -> dict[str, dict[str, Any]]:
    """Return usage by the id of a turn's prompt, back to the prompt `oldest`.

    A run belongs to the last prompt of the state that it has left, so a turn includes the runs
    that have resumed it.
    """
    thread_id, prompts = reader.thread.thread_id, dict[str, str]()
    async for link in newest_first(reader.threads.checkpointer, thread_id):
        if not link.run_id or link.run_id in prompts or link.source == "input":
            continue
        prompt = await reader.last_prompt(link.checkpoint_id)
        found = prompt.id if prompt else ""
        if len(prompts) == _MAX_RUNS or (oldest and found != oldest and oldest in prompts.values()):
            break
        prompts[link.run_id] = found
    of_runs = await ledger.of_runs(thread_id, [*prompts])
    return {
        turn: ledger.prices.payload(merged(m for run, m in of_runs.items() if prompts[run] == turn))
        for turn in {prompts[run] for run in of_runs}
    }
