"""The clients of one caller."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, cast

import httpx
from langgraph_sdk.client import LangGraphClient, SyncLangGraphClient

#: Holds the server's secret, and a user as JSON. By its name, the server keeps it from graphs.
USER_HEADER = "x-deerflow-test-token"

_PAGE = 100


class Clients:
    """They keep no connection open, so they need no closing, and outlast restarts and loops."""

    def __init__(self, url: str, headers: Mapping[str, str], timeout: float) -> None:
        self.url = url
        #: What every request carries, for a client of another kind.
        self.headers = dict(headers)
        self._settings: dict[str, Any] = {
            "base_url": url,
            "headers": self.headers,
            "timeout": timeout,
            "limits": httpx.Limits(max_keepalive_connections=0),
            "trust_env": False,  # a proxy cannot reach this machine's loopback
            "verify": False,  # there is no TLS, and loading certificates is slow
        }

    @cached_property
    def http(self) -> httpx.Client:
        return httpx.Client(**self._settings)

    @cached_property
    def client(self) -> SyncLangGraphClient:
        return SyncLangGraphClient(httpx.Client(**self._settings))

    @cached_property
    def async_client(self) -> LangGraphClient:
        return LangGraphClient(httpx.AsyncClient(**self._settings))

    def snapshot(self, thread_id: str) -> dict[str, Any]:
        """Return a thread's state and its whole history, with those of its subgraphs."""
        state = self.client.threads.get_state(thread_id, subgraphs=True)
        return {"state": state, "history": self._history(thread_id, "")}

    def _history(self, thread_id: str, namespace: str) -> list[dict[str, Any]]:
        """Newest first. The task of a subgraph gets the key `history`."""
        states: list[dict[str, Any]] = []
        while page := self.client.threads.get_history(
            thread_id,
            limit=_PAGE,
            before=states[-1]["checkpoint"] if states else None,
            checkpoint=cast(Any, {"checkpoint_ns": namespace}),
        ):
            states += cast(list[dict[str, Any]], page)
        for task in (task for state in states for task in state["tasks"]):
            if inner := (task.get("checkpoint") or {}).get("checkpoint_ns"):
                task["history"] = self._history(thread_id, inner)
        return states
