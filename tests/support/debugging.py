"""Threads of the project `debugging`, and the console's routes for them."""

import pytest

from support.talking import SETUPS

ITEMS = ["a", "b", "bad <b>c</b>", "slow", "e"]


def server_fixture(setups=SETUPS):
    @pytest.fixture(params=setups, ids="-".join)
    def server(request, shared_server):
        return shared_server("debugging", *request.param)

    return server


def ran(server, graph, given, **options):
    """Return a new thread on which `graph` has run, to its end or not."""
    thread = server.sdk.threads.create()["thread_id"]
    server.sdk.runs.wait(thread, graph, input=given, raise_error=False, **options)
    return thread


def conversation(server, turns):
    """Return a thread with that many turns, whose replies have `usage_metadata`."""
    thread = server.sdk.threads.create()["thread_id"]
    said = [
        {"role": role, "content": f"{role} {n} " + "word " * 100}
        for n in range(turns - 1)
        for role in ("user", "ai")
    ]
    server.sdk.runs.wait(thread, "chat", input={"messages": [*said, ("user", "last")]})
    return thread


def get(server, thread, path, **query):
    response = server.http.get(f"/api/console/threads/{thread}/{path}", params=query)
    assert response.is_success, response.text
    return response.json()


def values(server, thread):
    return server.sdk.threads.get_state(thread)["values"]
