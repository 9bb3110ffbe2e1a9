"""A project's server on a scratch database."""

import json
import secrets
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from deerflow_testing.clients import USER_HEADER, Clients
from deerflow_testing.options import Mode, Variables, as_text, checked_mode, options_of
from deerflow_testing.postgres import scratch_database
from deerflow_testing.process import ModeUnavailableError, Process, ServerError

if TYPE_CHECKING:
    import httpx
    from langgraph_sdk.client import LangGraphClient, SyncLangGraphClient

#: After this a reset is given up, and the server replaced. A cancelled graph has 4 s to stop.
_RESET_SECONDS = 15


class Server:
    """Runs within a `with` block. docs/testing.md lists the options."""

    url: str
    mode: Mode
    #: The mode that the project's settings name.
    configured_mode: Mode
    #: The scratch database, as `--database` takes it.
    database_url: str
    _clients: Clients

    def __init__(self, project: str | Path | None = None, **options: Any) -> None:
        self.options = options_of(project, **options)
        self.why_no_delta: str | None = None
        self._secret = secrets.token_hex(16)
        self._cleanup = ExitStack()
        self._process: Process | None = None
        self._port = self._log_start = 0

    def __enter__(self) -> Self:
        __tracebackhide__ = True
        return self.open()

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def client(self) -> "SyncLangGraphClient":
        return self._clients.client

    @property
    def async_client(self) -> "LangGraphClient":
        return self._clients.async_client

    @property
    def http(self) -> "httpx.Client":
        return self._clients.http

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.is_running

    @property
    def log(self) -> str:
        """What the server and its graphs have printed during this test."""
        with self._log.open("rb") as file:
            file.seek(self._log_start)
            return file.read().decode(errors="replace")

    def snapshot(self, thread_id: str) -> dict[str, Any]:
        return self._clients.snapshot(thread_id)

    def with_headers(self, headers: Mapping[str, str]) -> Clients:
        """Return clients that send just these headers, which the real `authenticate` judges."""
        return Clients(self.url, headers, self.options.timeout)

    def as_user(
        self, identity: str, *, headers: Mapping[str, str] | None = None, **fields: Any
    ) -> Clients:
        """Return the clients of a user, as if `authenticate` had returned these fields."""
        if not self._has_auth:
            raise ServerError(
                "as_user needs `auth` in langgraph.json: without it, nobody is a user"
            )
        user = json.dumps({"identity": identity, **fields})
        return self.with_headers({**(headers or {}), USER_HEADER: f"{self._secret} {user}"})

    def open(self) -> Self:
        """Make the scratch database, and start."""
        __tracebackhide__ = True
        with ExitStack() as stack:
            scratch = tempfile.TemporaryDirectory(prefix="deerflow-test-")
            self._scratch = Path(stack.enter_context(scratch))
            self._log = self._scratch / "server.log"
            if postgres := self.options.postgres:
                self.database_url = stack.enter_context(scratch_database(postgres))
            else:
                self.database_url = f"sqlite:///{self._scratch / 'threads.db'}"
            self.start()
            self._cleanup = stack.pop_all()
        return self

    def close(self) -> None:
        """Stop, without waiting for runs to finish, and delete the scratch database."""
        with self._cleanup:
            try:
                self._asked("skip_drain")
            except BaseException:
                self.stop(kill=True)
                raise
            self.stop()

    def start(self, *, mode: Mode | None = None, env: Variables | None = None) -> None:
        """Start after `stop`, on the same port and database. `env` adds to the variables."""
        __tracebackhide__ = True
        if self.is_running:
            raise ServerError("The server is running already. Use restart().")
        self._require(mode)
        self.stop(kill=True)  # whatever a crashed one has left
        options = self.options
        self.options = options = replace(
            options, mode=mode or options.mode, env=options.env | as_text(env)
        )
        variables = {k: v for k, v in (options.inherited | options.env).items() if v is not None}
        self._process = Process(options.folder, variables, self._log)
        launch = asdict(options) | {
            "inherited": {},
            "scratch": str(self._scratch),
            "database_url": self.database_url,
            "port": self._port,
            "secret": self._secret,
        }
        try:
            self._started(self._process.ask(launch, options.timeout))
        except BaseException as error:
            self.stop(kill=True)
            if type(error) is ServerError:
                raise self._failure("start", error) from None
            raise

    def stop(self, *, kill: bool = False) -> None:
        """Stop as at a deployment, or with `kill` as in a crash. The database stays."""
        __tracebackhide__ = True
        process, self._process = self._process, None
        try:
            if process and kill:
                process.kill()
            elif process:
                process.terminate(self.options.timeout)
        except ServerError as error:
            raise self._failure("stop", error) from None

    def restart(
        self, *, kill: bool = False, mode: Mode | None = None, env: Variables | None = None
    ) -> None:
        """Stop and start. Every client goes on working."""
        __tracebackhide__ = True
        self._require(mode)
        self.stop(kill=kill)
        self.start(mode=mode, env=env)

    def reset(self) -> bool:
        """Put the database back as it was after the first start. Returns whether that worked."""
        is_reset = self._asked("reset")
        if is_reset:
            self._clients = self.with_headers(self._clients.headers)  # a test may have closed one
            self._log_start = self._log.stat().st_size
        return is_reset

    def _asked(self, command: str) -> bool:
        """Return whether the command was carried out. A server that does not answer is killed."""
        if self._process and self._process.is_running:
            with suppress(ServerError):
                return bool(self._process.ask({"command": command}, _RESET_SECONDS)["is_done"])
            self.stop(kill=True)
        return False

    def _require(self, mode: Mode | None) -> None:
        __tracebackhide__ = True
        if checked_mode(mode) == "delta" and self.why_no_delta:
            raise ModeUnavailableError(self.why_no_delta)

    def _started(self, answer: dict[str, Any]) -> None:
        __tracebackhide__ = True
        if "unavailable" in answer:
            raise ModeUnavailableError(answer["unavailable"])
        if "error" in answer:
            raise ServerError(answer["error"])
        self.url, self._port, self._has_auth = answer["url"], answer["port"], answer["has_auth"]
        self.mode, self.configured_mode = answer["mode"], answer["configured_mode"]
        self.why_no_delta = answer["why_no_delta"]
        self._clients = self.with_headers(answer["headers"])

    def _failure(self, action: str, cause: BaseException) -> ServerError:
        log = f"\n\nIts log:\n{self.log}" if self.log.strip() else ""
        return ServerError(f"The server did not {action}: {cause}{log}")
