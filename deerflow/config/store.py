"""The key `store` of `langgraph.json`."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from deerflow.config.files import ImportPath, Section

MAX_TTL_MINUTES = 100 * 365 * 24 * 60

Minutes = Annotated[float, Field(gt=0, le=MAX_TTL_MINUTES)]


class StoreIndexConfig(Section):
    embed: str = Field(min_length=1)
    """`provider:model`, or the path of a function or an `Embeddings` object."""
    dims: int = Field(ge=1, le=2**16)
    fields: list[str] = ["$"]
    """The paths in a value whose text is embedded. `$` is the whole value."""


class StoreTtlConfig(Section):
    default_ttl: Minutes | None = None
    refresh_on_read: bool = True
    sweep_interval_minutes: Minutes | None = None
    """By default `server.sweep_seconds`."""


class StoreConfig(Section):
    path: ImportPath | None = None
    """A store that replaces the server's."""
    index: StoreIndexConfig | None = None
    ttl: StoreTtlConfig = Field(default_factory=StoreTtlConfig)

    def warnings(self) -> Iterator[str]:
        for key in ("index", "ttl"):
            if self.path and key in self.model_fields_set:
                yield f"store.{key} is ignored: give it to the store of store.path, in its code"
