"""Fields that several routes have."""

from typing import Annotated, Any, Literal
from urllib.parse import quote

from pydantic import Field

from deerflow.persistence.thread_meta.base import Ttl
from deerflow.runtime.runs.options import MAX_DELAY_SECONDS, Fields

MAX_PAGE = 1000

Limit = Annotated[int, Field(ge=1, le=MAX_PAGE)]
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
