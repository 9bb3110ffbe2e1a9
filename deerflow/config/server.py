"""The settings of the server itself: where it listens, its timers and its limits."""

import re
from pathlib import Path
from typing import Any

from pydantic import Field, SecretStr, field_validator

from deerflow.config.files import Section


class ServerConfig(Section):
    host: str = Field(default="127.0.0.1", min_length=1)
    """The address to listen on."""
    port: int = Field(default=2024, ge=0, le=65535)
    """The port to listen on. With 0 the system picks a free one."""
    allowed_hosts: list[str] = []
    """The domain names under which the server is reached. `*` stands for any characters."""
    api_keys: list[SecretStr] = []
    """The keys of which a request needs one, for a project without `auth`."""
    allow_anonymous: bool = False
    """Whether to listen beyond loopback with neither `api_keys` nor a project's `auth`."""
    context_secrets: list[str] = []
    """The keys of `context` and `configurable` that are credentials: masked, and not kept."""
    worker: bool = True
    """Whether this process executes runs. If not, it only answers, which takes Postgres."""
    processes: int = Field(default=1, ge=1, le=256)
    """How many processes one command starts. More than one takes Postgres."""
    isolated_loops: bool = False
    """Whether each run has its own event loop, so that a node that blocks holds up no other."""
    lease_seconds: float = Field(default=10, ge=1, le=3600)
    """On Postgres, how long a process may be silent before others take over its runs."""
    max_concurrent_runs: int = Field(default=128, ge=1)
    """How many runs execute at once. Others wait as `pending`."""
    max_run_attempts: int = Field(default=5, ge=1)
    """How often a run is started, when the server keeps dying under it, before it fails."""
    drain_seconds: float = Field(default=10, ge=0)
    """How long a stopping server waits for its runs. The rest resume after the restart."""
    heartbeat_seconds: float = Field(default=5, gt=0)
    """The longest silence on a stream or a pending wait."""
    stream_retention_seconds: float = Field(default=120, ge=0)
    """How long a run's stream events can be replayed."""
    resumable_retention_seconds: float = Field(default=3600, ge=0)
    """The same for runs created with `stream_resumable`."""
    sweep_seconds: float = Field(default=10, gt=0)
    """How often expired events and threads are deleted."""
    max_body_bytes: int = Field(default=32 * 2**20, ge=1)
    """The largest request body, or message on a WebSocket."""
    # LangGraph's serializer gives up at 255 levels, and a graph wraps its input in a few more.
    max_json_depth: int = Field(default=100, ge=1, le=200)
    """The deepest nesting in a body."""
    max_json_values: int = Field(default=500_000, ge=1)
    """The most values in a body."""
    max_metadata_values: int = Field(default=10_000, ge=1)
    """The most values in a request's `metadata`. A thread's are each indexed."""
    max_page_size: int = Field(default=10_000, ge=1, le=30_000)
    """The most entries in a page, and in a list of ids or runs in a request."""
    max_store_page_size: int = Field(default=100_000, ge=1, lt=2**31)
    """The same for the store, whose clients list a whole namespace with one large limit."""
    max_page_bytes: int = Field(default=256 * 2**20, ge=1)
    """The most state in a page of history or of threads."""
    max_queued_runs: int = Field(default=1000, ge=1)
    """How many runs may wait on one thread."""
    max_run_seconds: float = Field(default=86_400, gt=0, le=10**9)
    """How long after its first start a run is stopped, with the status `timeout`."""
    max_open_streams: int = Field(default=10_000, ge=1)
    """How many streams, waits and WebSockets one process keeps open."""
    max_concurrent_runs_per_user: int | None = Field(default=None, ge=1)
    """With `auth`, how many runs of one user execute at once. Default: half the slots."""
    max_queued_runs_per_user: int = Field(default=1000, ge=1)
    """With `auth`, how many runs of one user may wait."""
    max_open_streams_per_user: int = Field(default=1000, ge=1)
    """With `auth`, how many streams one process keeps open for one user."""
    show_tracebacks: bool | None = None
    """Whether the console shows a failed task's traceback. Default: not with a project's `auth`."""
    ui_bundle: Path | None = None
    """The file in which `deerflow ui build` has bundled the project's components."""

    @field_validator("allowed_hosts", "api_keys", "context_secrets", mode="before")
    @classmethod
    def _split(cls, names: Any) -> Any:
        return names.replace(",", " ").split() if isinstance(names, str) else names

    @field_validator("api_keys")
    @classmethod
    def _are_keys(cls, keys: list[SecretStr]) -> list[SecretStr]:
        if not all(re.fullmatch(r"[!-~]{16,}", key.get_secret_value()) for key in keys):
            raise ValueError(
                "a key has at least 16 characters, all ASCII and no space. "
                "Make one with `openssl rand -hex 32`."
            )
        return keys

    @field_validator("context_secrets")
    @classmethod
    def _are_paths(cls, names: list[str]) -> list[str]:
        for name in names:
            if not all(re.fullmatch(r"[^?\[\]]+", key) for key in name.split(".")):
                raise ValueError(
                    f"expected a key such as apiKeys, *_token or headers.cookie, not {name!r}"
                )
        return names

    @field_validator("allowed_hosts")
    @classmethod
    def _are_names(cls, names: list[str]) -> list[str]:
        for name in names:
            if not re.fullmatch(r"[\w*.-]+", name):
                raise ValueError(f"expected a name such as agents.example.com, not {name!r}")
        return [name.lower() for name in names]
