"""A running Agent Server, or any server with its API."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from operator import itemgetter
from typing import Any
from urllib.parse import quote

from deerflow.errors import ConfigError, GraphUnavailableError, NotFoundError
from deerflow.maintenance.history import History
from deerflow.moving.records import (
    Checkpoints,
    SourceAssistant,
    SourceChangedError,
    SourceCron,
    SourceItem,
    SourceRun,
    SourceThread,
    SourceUnavailableError,
    ThreadContents,
    ThreadGraph,
)
from deerflow.moving.report import THREAD, Report
from deerflow.moving.sources.client import Client, Limit, RefusedError
from deerflow.moving.sources.namespaces import is_in_later_call
from deerflow.moving.sources.omissions import Storage
from deerflow.moving.sources.rebuilding import Rebuilder
from deerflow.persistence.assistants import Assistant, Definition
from deerflow.persistence.crons import Cron
from deerflow.persistence.thread_meta.base import Ttl
from deerflow.runtime.auth.users import User, without_secrets

Json = dict[str, Any]

_OLDEST_FIRST = {"sort_by": "created_at", "sort_order": "asc"}
#: Without the values, which would make the list as large as all the threads.
_THREAD_FIELDS = ["thread_id", "created_at", "updated_at", "metadata", "status"]
_STATES_AT_ONCE, _NAMESPACES_AT_ONCE = 25, 4
#: What a server or its proxy answers for a route that it lacks, or lacks with its checkpointer.
_NO_ROUTE = (400, 403, 404, 405, 501)


class ServerSource:
    concurrency = 4

    def __init__(self, url: str, headers: Mapping[str, str], *, counts_hidden: bool) -> None:
        self._client, self._counts_hidden = Client(url, headers), counts_hidden
        self.name = self._client.name
        self._listed, self._has_storage = 0, True
        #: Only runs show a user's permissions, which their crons need too.
        self._users: dict[str, User] = {}

    async def check(self) -> None:
        """Refuse a source that cannot be read, before anything is made here."""
        try:
            await self.count_threads()
        except (RefusedError, SourceUnavailableError) as error:
            raise ConfigError(
                f"--from: {error}. Check the URL, and give credentials with "
                "DEERFLOW_SOURCE_API_KEY or --header."
            ) from None

    async def count_threads(self) -> int:
        total = await self._client.request("POST", "/threads/count", {})
        if not isinstance(total, int):
            raise RefusedError("what answers is not an Agent Server", 200)
        return total

    async def threads(self) -> AsyncIterator[SourceThread]:
        fields = _OLDEST_FIRST | {"select": _THREAD_FIELDS}
        async for row in self._rows("POST", "/threads/search", fields, "thread_id"):
            self._listed += 1
            yield self._thread(row)

    async def thread(self, thread_id: str) -> SourceThread:
        return self._thread(await self._of_thread(thread_id, "GET", "", {}))

    async def assistants(self) -> AsyncIterator[SourceAssistant]:
        async def versions(assistant_id: str) -> list[Assistant]:
            path = f"/assistants/{quote(assistant_id, safe='')}/versions"
            return [_assistant(row) async for row in self._rows("POST", path, {}, "version")]

        async for row in self._rows("POST", "/assistants/search", _OLDEST_FIRST, "assistant_id"):
            yield SourceAssistant(_assistant(row), partial(versions, row["assistant_id"]))

    async def items(self) -> AsyncIterator[Sequence[SourceItem]]:
        fields = {"namespace_prefix": [], "refresh_ttl": False}  # or reading would change them
        pages = self._client.pages(
            "POST", "/store/items/search", fields, lambda r: (*r["namespace"], r["key"]), "items"
        )
        async for page in pages:
            yield [
                SourceItem(tuple(r["namespace"]), r["key"], r["value"], *_times(r), is_scoped=True)
                for r in page
            ]

    async def crons(self) -> AsyncIterator[SourceCron]:
        async for row in self._rows("POST", "/runs/crons/search", _OLDEST_FIRST, "cron_id"):
            payload = row.get("payload") or {}
            created_at, updated_at = _times(row)
            cron = Cron(
                row["cron_id"],
                row.get("assistant_id") or payload["assistant_id"],
                row.get("thread_id"),
                row["schedule"],
                payload | {"metadata": row.get("metadata") or payload.get("metadata")},
                timezone=row.get("timezone"),
                end_time=_moment(row["end_time"]) if row.get("end_time") else None,
                on_run_completed=row.get("on_run_completed"),
                enabled=row.get("enabled", True),
                created_at=created_at,
                updated_at=updated_at,
            )
            identity = row.get("user_id")
            named = self._users.get(identity) or User.of(identity) if identity else None
            yield SourceCron(cron, creator=_user_of(payload) or named)

    async def report_rest(self, report: Report) -> None:
        if (unlisted := await self.count_threads() - self._listed) > 0:
            reason = "the source counts more threads than it has listed: import again"
            report.fail(THREAD, "", reason, unlisted)

    async def aclose(self) -> None:
        await self._client.aclose()

    async def _rows(self, method: str, path: str, fields: Json, key: str) -> AsyncIterator[Json]:
        async for page in self._client.pages(method, path, fields, itemgetter(key)):
            for row in page:
                yield row

    async def _of_thread(
        self, thread_id: str, method: str, path: str, fields: Json, limit: Limit | None = None
    ) -> Any:
        try:
            return await self._client.request(method, _path(thread_id) + path, fields, limit)
        except RefusedError as error:
            if error.status == 404 and not path:
                raise NotFoundError("Thread", thread_id) from None
            if error.status == 404:  # which may also be said of its graph
                await self.thread(thread_id)
            raise

    def _thread(self, row: Json) -> SourceThread:
        created_at, updated_at = _times(row)
        return SourceThread(
            row["thread_id"],
            row["metadata"] or {},
            row["status"],
            created_at,
            updated_at,
            partial(self._contents, row),
            version=self._counts_hidden,
        )

    async def _contents(self, listed: Json) -> ThreadContents:
        thread_id = listed["thread_id"]
        row = await self._of_thread(thread_id, "GET", "", {"include": "ttl"})
        if any(row[name] != listed[name] for name in _THREAD_FIELDS):
            raise SourceChangedError(thread_id)
        found = [run async for run in self._rows("GET", f"{_path(thread_id)}/runs", {}, "run_id")]
        runs = sorted(map(_run, found), key=lambda run: run.created_at)
        error = row.get("error") if isinstance(row.get("error"), dict) else None
        if error and runs and runs[-1].status == "error":
            runs[-1].error = error
        contents = ThreadContents(runs, partial(self._checkpoints, runs), error)
        if row.get("state_updated_at"):
            contents.state_updated_at = _moment(row["state_updated_at"])
        if ttl := row.get("ttl"):
            contents.ttl = Ttl(ttl=ttl["ttl_minutes"], strategy=ttl["strategy"])
            contents.expires_at = _moment(ttl["expires_at"]) if ttl.get("expires_at") else None
        # The API does not say who has made a thread. Its metadata and its first run together do.
        if runs and (user := _user_of(runs[0].options)):
            self._users[user.identity] = User(without_secrets(user))
            is_named = user.identity in (row["metadata"] or {}).values()
            contents.creator = user if is_named else None
        contents.is_anonymous = (row["metadata"] or {}).keys() <= {"graph_id", "assistant_id"}
        return contents

    async def _checkpoints(
        self, runs: list[SourceRun], history: History, graph: ThreadGraph
    ) -> Checkpoints:
        thread_id, limit = history.thread_id, Limit(_STATES_AT_ONCE)
        if not graph.reader.has_graph:
            if not await self._of_thread(thread_id, "POST", "/history", {"limit": 1}):
                return Checkpoints(0, are_rebuilt=True)
            problem = graph.reader.problem
            raise GraphUnavailableError(f"Its states cannot be rebuilt without a graph. {problem}")
        rebuilder = Rebuilder(history, graph, runs)
        omissions, shown = rebuilder.omissions, set[str]()
        await self._read_found(thread_id, rebuilder, limit, shown)
        storage = await self._search(thread_id, rebuilder, limit, shown)
        try:
            latest = await self._of_thread(thread_id, "GET", "/state", {})
        except RefusedError as error:
            if error.status != 500:  # which `langgraph dev` answers for some waiting joins
                raise
            latest = None
            rebuilder.notes.append(
                "the source fails on its state, so only its history was compared"
            )
        await rebuilder.finish(latest if latest and latest.get("checkpoint") else None)
        if storage:
            omissions.compare(storage, len(shown))
        elif self._counts_hidden and shown:
            omissions.estimate()
        return Checkpoints(limit.received, True, omissions.listed(), rebuilder.notes)

    async def _read_found(
        self, thread_id: str, rebuilder: Rebuilder, limit: Limit, shown: set[str]
    ) -> None:
        """`shown` gets the id of each checkpoint that the source has given."""
        while (namespace := rebuilder.next_namespace()) is not None:
            try:
                async for state in self._states(thread_id, namespace, limit):
                    shown.add(state["checkpoint"]["checkpoint_id"])
                    rebuilder.take(state, namespace)
            except RefusedError as error:
                if not namespace:
                    raise
                rebuilder.forget(namespace)
                rebuilder.omissions.drop(f"those of a subgraph: {error}")

    async def _search(
        self, thread_id: str, rebuilder: Rebuilder, limit: Limit, shown: set[str]
    ) -> Storage | None:
        """Ask for hidden subgraphs, until all checkpoints that the source counts are found."""
        if not self._counts_hidden:
            return None
        storage = None
        try:
            storage = await self._storage(thread_id)
            while rebuilder.namespaces.hidden and (not storage or storage.checkpoints > len(shown)):
                await self._count_hidden(thread_id, rebuilder, shown)
                await self._read_found(thread_id, rebuilder, limit, shown)
        except RefusedError as error:
            if not storage or error.status != 400:  # with a count, the rest is named anyway
                rebuilder.omissions.refused(error)
        return storage

    async def _count_hidden(self, thread_id: str, rebuilder: Rebuilder, shown: set[str]) -> None:
        async def count(namespace: str) -> None:
            states = self._states(thread_id, namespace, Limit(_STATES_AT_ONCE))
            if new := {state["checkpoint"]["checkpoint_id"] async for state in states} - shown:
                shown.update(new)
                rebuilder.namespaces.mark_filled(namespace)
                rebuilder.omissions.hide(namespace, len(new))

        wanted = rebuilder.namespaces.hidden
        some = [wanted.popleft() for _ in range(min(len(wanted), _NAMESPACES_AT_ONCE))]
        for outcome in await asyncio.gather(*map(count, some), return_exceptions=True):
            if outcome:
                raise outcome

    async def _storage(self, thread_id: str) -> Storage | None:
        if not self._has_storage:
            return None
        try:
            answer = await self._of_thread(thread_id, "GET", "/storage", {})
        except RefusedError as error:
            if error.status not in _NO_ROUTE:
                raise
            self._has_storage = False
            return None
        sizes = answer["channel_values"]["by_channel"]
        filled = {name for name, size in sizes.items() if size["bytes"]}
        return Storage(answer["checkpoints"]["count"], filled)

    async def _states(self, thread_id: str, namespace: str, limit: Limit) -> AsyncIterator[Json]:
        """Yield the states of one namespace, newest first."""
        fields: Json = {"checkpoint": {"checkpoint_ns": namespace}} if namespace else {}
        while page := await self._of_thread(thread_id, "POST", "/history", fields, limit):
            if is_in_later_call(namespace) and page[0]["checkpoint"]["checkpoint_ns"] != namespace:
                return  # an older LangGraph gives the first call of a `checkpointer=True` subgraph
            # `langgraph dev` takes `before` in this form only.
            before = {"configurable": {"checkpoint_id": page[-1]["checkpoint"]["checkpoint_id"]}}
            if before == fields.get("before"):
                raise RefusedError("the source gives the same states for every page", 200)
            for state in page:
                yield state
            if len(page) < limit.asked:
                return
            fields = fields | {"before": before}


def _path(thread_id: str) -> str:
    return f"/threads/{quote(thread_id, safe='')}"


def _moment(text: str) -> datetime:
    moment = datetime.fromisoformat(text)
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


def _times(row: Json) -> tuple[datetime, datetime]:
    return _moment(row["created_at"]), _moment(row.get("updated_at") or row["created_at"])


def _user_of(options: Json) -> User | None:
    settings = (options.get("config") or {}).get("configurable") or {}
    fields = settings.get("langgraph_auth_user")
    return User.of(fields) if isinstance(fields, dict) and fields.get("identity") else None


def _assistant(row: Json) -> Assistant:
    documents = (row.get(name) or {} for name in ("config", "context", "metadata"))
    definition = Definition(
        row["graph_id"], row.get("name") or "Untitled", row.get("description"), *documents
    )
    return Assistant(row["assistant_id"], row["version"], *_times(row), definition)


def _run(row: Json) -> SourceRun:
    given = row.get("kwargs") or {}
    options = given | {name: row.get(name) for name in ("metadata", "multitask_strategy")}
    options["stream_subgraphs"] = given.get("subgraphs")
    options["stream_resumable"] = given.get("resumable")
    graph_id = ((given.get("config") or {}).get("configurable") or {}).get("graph_id")
    return SourceRun(
        row["run_id"], row["assistant_id"], graph_id, row["status"], *_times(row), options
    )
