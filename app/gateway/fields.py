"""Fields that several routes have."""

import re
from functools import partial
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import Header, Query
from pydantic import AfterValidator, BeforeValidator, Field

from deerflow.config.app_config import get_app_config
from deerflow.errors import InvalidInputError
from deerflow.persistence.thread_meta.base import Ttl
from deerflow.runtime.ids import Id
from deerflow.runtime.options import MAX_DELAY_SECONDS, Fields

LastEventId = Annotated[str | None, Header()]
Modes = Annotated[list[str] | None, Query()]


def _within(setting: str, size: int) -> int:
    if size > (limit := getattr(get_app_config().server, setting)):
        raise ValueError(f"must be at most {limit:,} (server.{setting})")
    return size


def _is_short(items: Any) -> Any:
    if isinstance(items, list):
        _within("max_page_size", len(items))
    return items


#: For a list in a request, which may be as long as a page.
AS_A_PAGE = BeforeValidator(_is_short)

Limit = Annotated[int, Field(ge=1), AfterValidator(partial(_within, "max_page_size"))]
StoreLimit = Annotated[int, Field(ge=1), AfterValidator(partial(_within, "max_store_page_size"))]
Ids = Annotated[list[Id], AS_A_PAGE]
Offset = Annotated[int, Field(ge=0, le=2**31)]
SortOrder = Literal["asc", "desc"]


class TtlBody(Fields):
    ttl: float = Field(gt=0, le=MAX_DELAY_SECONDS / 60, description="Minutes without activity.")
    strategy: Literal["delete", "keep_latest"] = "delete"

    def plain(self) -> Ttl:
        return {"ttl": self.ttl, "strategy": self.strategy}


def selected(payload: dict[str, Any], select: list[Any] | None) -> dict[str, Any]:
    return {name: payload[name] for name in select} if select else payload


def thread_path(thread_id: str, prefix: str = "") -> str:
    return f"{prefix}/threads/{quote(thread_id, safe='')}"


def listed(field: str, given: list[str] | None, allowed: tuple[str, ...]) -> list[str]:
    """Read a list from a query, where clients repeat the key, or send JSON or commas."""
    names: list[str] = []
    for value in given or ():
        names += re.findall(r'[^\s,"\[\]]+', value)
    for name in names:
        if name not in allowed:
            raise InvalidInputError(f"{field}: must be among {', '.join(allowed)}, not {name!r}")
    return names


def without_owner(metadata: dict[str, Any]) -> dict[str, Any]:
    """A client does not get to say whose thread it is."""
    return {key: value for key, value in metadata.items() if key not in ("owner_id", "user_id")}
