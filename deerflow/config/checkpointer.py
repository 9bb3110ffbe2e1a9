"""The key `checkpointer` of `langgraph.json`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from deerflow.config.files import ImportPath, Section
from deerflow.config.store import Minutes
from deerflow.errors import ConfigError

if TYPE_CHECKING:
    from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

_Allowlist = list[Annotated[list[str], Field(min_length=2)]] | bool


class ThreadTtlConfig(Section):
    default_ttl: Minutes | None = None
    """Minutes without activity after which a thread expires, unless it has a `ttl` of its own."""
    strategy: Literal["delete", "keep_latest"] = "delete"
    sweep_interval_minutes: Minutes | None = None
    """By default `server.sweep_seconds`."""
    sweep_limit: int = Field(default=1000, ge=1, lt=2**31)


class SerdeConfig(Section):
    allowed_json_modules: _Allowlist = False
    allowed_msgpack_modules: _Allowlist | None = None
    """False allows only the types that LangGraph knows to be safe. None leaves it to LangGraph."""
    pickle_fallback: bool = False

    @field_validator("pickle_fallback")
    @classmethod
    def _no_pickle(cls, wanted: bool) -> bool:
        if wanted:
            raise ValueError(
                "pickle is not supported, since whoever can write to the database could then run "
                "code on the server. Remove the key, and keep dataclasses or Pydantic models in "
                "the state."
            )
        return wanted


class CheckpointerConfig(Section):
    path: ImportPath | None = None
    """A saver that replaces the server's."""
    backend: str = "default"
    """The Agent Server's name for where checkpoints are kept. Here `path` alone decides."""
    ttl: ThreadTtlConfig = Field(default_factory=ThreadTtlConfig)
    serde: SerdeConfig = Field(default_factory=SerdeConfig)

    @field_validator("serde", mode="before")
    @classmethod
    def _null_is_strict(cls, serde: Any) -> Any:
        """Here, unlike anywhere else in the file, null differs from leaving the key out."""
        if isinstance(serde, dict) and serde.get("allowed_msgpack_modules", True) is None:
            return serde | {"allowed_msgpack_modules": False}
        return serde

    @model_validator(mode="after")
    def _own_saver_has_own_serde(self) -> Self:
        if self.path and self.serde.model_fields_set - {"pickle_fallback"}:
            raise ValueError("`serde` cannot reach the saver of `path`: pass one to it in its code")
        return self

    def warnings(self) -> Iterator[str]:
        if self.backend != "default" and not (self.backend == "custom" and self.path):
            yield (
                "checkpointer.backend is ignored: checkpoints are in the server's database, "
                "unless checkpointer.path names a saver"
            )

    def build_serde(self) -> "JsonPlusSerializer":
        # LangGraph reads variables as it is imported, and the project's `env` may set them.
        from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

        from deerflow.langgraph_private import MSGPACK_ALLOWLIST

        allowlists = self.serde.model_dump(
            include={"allowed_json_modules", "allowed_msgpack_modules"}, exclude_none=True
        )
        problem = MSGPACK_ALLOWLIST.problem  # such a version allows every type
        if problem and allowlists.pop("allowed_msgpack_modules", True) is not True:
            raise ConfigError(f"checkpointer.serde.allowed_msgpack_modules: {problem}")
        for name, allowed in allowlists.items():
            if isinstance(allowed, list):
                allowed = [
                    _type_name(path, whole=name == "allowed_json_modules") for path in allowed
                ]
            allowlists[name] = allowed or None
        return JsonPlusSerializer(**allowlists)


def _type_name(path: list[str], *, whole: bool) -> tuple[str, ...]:
    """LangGraph knows a JSON type by each part of its path, a msgpack type by module and name."""
    *module, name = ".".join(path).split(".")
    return (*module, name) if whole else (".".join(module), name)
