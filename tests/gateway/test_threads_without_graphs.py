"""A thread that has no graph yet is for its caller to mend, so no route calls it a server error."""

import uuid

import pytest
from support.auth_routes import CALLS, attempt
from support.tenants import Tenant

#: How such a thread is made. Under /api it gets an empty first checkpoint.
THREADS = {
    "it names none": ("/threads", {}),
    "it has a checkpoint": ("/api/threads", {}),
    "it names an unknown graph": ("/api/threads", {"metadata": {"graph_id": "nowhere"}}),
    "it names an unknown assistant": ("/api/threads", {"assistant_id": str(uuid.uuid4())}),
}


@pytest.mark.parametrize("kind", THREADS)
def test_no_route_is_a_server_error(shared_server, kind):
    server = shared_server("tenants")
    owner, answers = Tenant(server), {}
    for route in (route for route in CALLS if "{thread_id}" in route and "{run_id}" not in route):
        thread_id = owner("POST", *THREADS[kind])["thread_id"]
        latest = owner("GET", f"/threads/{thread_id}/state")["checkpoint_id"]
        ids = {"thread_id": thread_id, "checkpoint_id": latest or "none", "answer_id": "none"}
        answers[route] = attempt(server, route, ids, owner.headers)
    assert {route: answer for route, answer in answers.items() if answer[0] >= 500} == {}
    for view in ("graph", "state"):
        status, text = answers[f"GET /api/console/threads/{{thread_id}}/{view}"]
        assert (status, "has no graph yet" in text) == (400, True), text
