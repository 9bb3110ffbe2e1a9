"""Telling an outage from a request that is too long, by whether a short one is answered."""

from contextlib import suppress
from typing import TYPE_CHECKING

from langchain_core.runnables import RunnableConfig
from langgraph.constants import TAG_HIDDEN, TAG_NOSTREAM

if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel

_PROMPT = "Reply with the word OK."
#: No stream mode shows the tokens of a call with these tags.
_UNSEEN: RunnableConfig = {"tags": [TAG_NOSTREAM, TAG_HIDDEN], "run_name": "probe"}


def is_answering(model: "BaseChatModel") -> bool:
    with suppress(Exception):  # the caller has the error that counts
        model.invoke(_PROMPT, _UNSEEN)
        return True
    return False


async def ais_answering(model: "BaseChatModel") -> bool:
    with suppress(Exception):
        await model.ainvoke(_PROMPT, _UNSEEN)
        return True
    return False
