"""The names that callers choose."""

import re
from typing import Annotated

from pydantic import AfterValidator

_ID = re.compile(r"[^/\s\x00-\x1f\x7f-\x9f\ud800-\udfff]{1,255}")


def check_id(name: str) -> str:
    if not _ID.fullmatch(name):
        raise ValueError("must be 1 to 255 characters, with no white space, control or slash")
    if name in (".", ".."):
        raise ValueError("must not be . or .., which no URL can name")
    return name


def check_name(name: str) -> str:
    if "\0" in name or len(name) > 2000:
        raise ValueError("must be at most 2,000 characters, with no NUL")
    return name


#: The id of a thread or a run.
Id = Annotated[str, AfterValidator(check_id)]
#: A name that the project or LangGraph has chosen: of a graph, a namespace or a checkpoint.
Name = Annotated[str, AfterValidator(check_name)]
