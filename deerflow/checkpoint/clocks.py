"""LangGraph names a checkpoint by its writer's clock, and the greatest name is the latest."""

import asyncio
import time

from langgraph.checkpoint.base.id import UUID

from deerflow.errors import UnavailableError

_LONGEST_WAIT_SECONDS = 30
#: From the start of the Gregorian calendar to 1970, in a UUID's units of 100 ns.
_UNIX_EPOCH = 0x01B21DD213814000


async def outlast(checkpoint_id: str) -> None:
    """Wait until new checkpoints sort after this one. If they sorted before, they would be lost."""
    try:
        name = UUID(checkpoint_id)
    except ValueError:
        return
    ahead = (name.time - _UNIX_EPOCH) / 1e7 - time.time() if name.version == 6 else 0
    if ahead > _LONGEST_WAIT_SECONDS:
        raise UnavailableError(
            f"Checkpoint {checkpoint_id} is dated {ahead:.0f} seconds after this machine's time, "
            "so nothing can be written after it yet. Check the clocks of the servers."
        )
    if ahead > 0:
        await asyncio.sleep(ahead + 0.002)
