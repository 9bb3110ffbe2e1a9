"""How to call each route on what Alice owns, and what Bob must get when he does the same.

A route that is not here fails `test_auth_walk.py`. In a body or a query, `{name}` stands for one
of Alice's ids, and `{secret}` for a text that only her data has.
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Call:
    body: Any = None
    query: dict = field(default_factory=dict)
    #: Bob's status. With a 2xx he must get nothing of Alice's, and change nothing of hers.
    stranger: int = 404
    #: Whether Alice, who does the same, must see something of hers in the answer.
    shows: bool = False
    #: Whether the path names her thread with a pending run, and that run.
    pending: bool = False
    #: Whether her call deletes or cancels something that later calls need.
    spends: bool = False
    #: Whether the response stays open.
    endless: bool = False
    #: Whether there is nothing for it to serve, so that Alice gets what Bob does.
    absent: bool = False


PUBLIC = {"GET /ok", "GET /ready"}
#: These take a mailbox's capability, and no user's credentials.
BY_CAPABILITY = {
    "GET /api/mailbox/routes",
    "GET /api/mailbox/inbox",
    "POST /api/mailbox/routes/{route_id}/messages",
    "POST /api/mailbox/replies",
    "POST /api/mailbox/messages/{message_id}/cancel",
}

RUN = {"assistant_id": "chat", "input": {"messages": ["Hello"]}}
HER_RUN = RUN | {"assistant_id": "{assistant_id}"}
CRON = {"schedule": "0 0 1 1 *"}
ITEM = {"namespace": ["alice", "notes"], "key": "note"}
TITLE = {"metadata": {"title": "Changed"}}
RPC = {"jsonrpc": "2.0", "id": 1}
PROMPT = {"id": "prompt", "role": "user", "content": "Hello"}
CANCEL = Call(pending=True, spends=True)
DELETE = Call(spends=True)

CALLS = {
    "GET /info": Call(stranger=200),
    "GET /metrics": Call(stranger=200),
    # Threads
    "POST /threads": Call(
        {"thread_id": "{thread_id}", "if_exists": "do_nothing"}, stranger=409, shows=True
    ),
    "POST /threads/search": Call({"metadata": {"owner": "alice"}}, stranger=200, shows=True),
    "POST /threads/count": Call({"ids": ["{thread_id}"]}, stranger=200),
    "POST /threads/prune": Call({"thread_ids": ["{thread_id}"]}, stranger=200, spends=True),
    "GET /threads/{thread_id}": Call(shows=True),
    "PATCH /threads/{thread_id}": Call(TITLE, shows=True),
    "DELETE /threads/{thread_id}": DELETE,
    "POST /threads/{thread_id}/copy": Call(shows=True),
    "GET /threads/{thread_id}/state": Call(shows=True),
    "POST /threads/{thread_id}/state": Call({"values": {"messages": ["More"]}}),
    "PATCH /threads/{thread_id}/state": Call(TITLE),
    "GET /threads/{thread_id}/state/{checkpoint_id}": Call(shows=True),
    "POST /threads/{thread_id}/state/checkpoint": Call({}, shows=True),
    "GET /threads/{thread_id}/history": Call(shows=True),
    "POST /threads/{thread_id}/history": Call({}, shows=True),
    "GET /threads/{thread_id}/stream": Call(endless=True),
    "POST /threads/{thread_id}/stream/events": Call({"channels": ["values"]}, endless=True),
    "POST /threads/{thread_id}/commands": Call({"id": 1, "method": "run.start", "params": RUN}),
    # Runs
    "GET /threads/{thread_id}/runs": Call(shows=True),
    "POST /threads/{thread_id}/runs": Call(RUN | {"if_not_exists": "create"}),
    "POST /threads/{thread_id}/runs/wait": Call(RUN, shows=True),
    "POST /threads/{thread_id}/runs/stream": Call(RUN, shows=True),
    "GET /threads/{thread_id}/runs/{run_id}": Call(shows=True),
    "DELETE /threads/{thread_id}/runs/{run_id}": DELETE,
    "POST /threads/{thread_id}/runs/{run_id}/cancel": CANCEL,
    "GET /threads/{thread_id}/runs/{run_id}/join": Call(shows=True),
    "GET /threads/{thread_id}/runs/{run_id}/stream": Call(),
    "POST /runs": Call(HER_RUN, shows=True),
    "POST /runs/wait": Call(HER_RUN),
    "POST /runs/stream": Call(HER_RUN),
    "POST /runs/batch": Call([RUN | {"thread_id": "{thread_id}"}]),
    "POST /runs/cancel": Call({"status": "all"}, stranger=204, spends=True),
    "GET /runs/{run_id}/stream": Call(),
    # Assistants
    "POST /assistants": Call(
        {"graph_id": "chat", "assistant_id": "{assistant_id}", "if_exists": "do_nothing"},
        stranger=409,
        shows=True,
    ),
    "POST /assistants/search": Call({}, stranger=200, shows=True),
    "POST /assistants/count": Call({"name": "{secret}"}, stranger=200),
    "GET /assistants/{assistant_id}": Call(shows=True),
    "PATCH /assistants/{assistant_id}": Call(TITLE, shows=True),
    "DELETE /assistants/{assistant_id}": Call(query={"delete_threads": "true"}, spends=True),
    "POST /assistants/{assistant_id}/versions": Call({}, shows=True),
    "POST /assistants/{assistant_id}/latest": Call({"version": 1}, shows=True),
    "GET /assistants/{assistant_id}/graph": Call(),
    "GET /assistants/{assistant_id}/schemas": Call(),
    "GET /assistants/{assistant_id}/subgraphs": Call(),
    "GET /assistants/{assistant_id}/subgraphs/{namespace}": Call(),
    # The store
    "PUT /store/items": Call(ITEM | {"value": {"text": "Changed"}}, stranger=204, spends=True),
    "GET /store/items": Call(query=ITEM | {"namespace": "alice.notes"}, stranger=200, shows=True),
    "DELETE /store/items": Call(ITEM, stranger=204, spends=True),
    "POST /store/items/search": Call({"namespace_prefix": ["alice"]}, stranger=200, shows=True),
    "POST /store/namespaces": Call({"prefix": ["*"]}, stranger=200),
    # Crons
    "POST /runs/crons": Call(HER_RUN | CRON),
    "POST /threads/{thread_id}/runs/crons": Call(RUN | CRON),
    "POST /runs/crons/search": Call({}, stranger=200, shows=True),
    "POST /runs/crons/count": Call({"thread_id": "{thread_id}"}, stranger=200),
    "GET /runs/crons/{cron_id}": Call(shows=True),
    "PATCH /runs/crons/{cron_id}": Call({"enabled": False}, shows=True),
    "DELETE /runs/crons/{cron_id}": DELETE,
    # The same threads under /api
    "POST /api/threads": Call({"thread_id": "{thread_id}"}, stranger=409, shows=True),
    "POST /api/threads/search": Call({}, stranger=200, shows=True),
    "GET /api/threads/{thread_id}": Call(shows=True),
    "PATCH /api/threads/{thread_id}": Call(TITLE, shows=True),
    "DELETE /api/threads/{thread_id}": DELETE,
    "GET /api/threads/{thread_id}/state": Call(shows=True),
    "POST /api/threads/{thread_id}/state": Call({"values": {"messages": []}}, spends=True),
    "POST /api/threads/{thread_id}/history": Call({}, shows=True),
    "POST /api/threads/{thread_id}/compact": Call({"force": False}),
    "POST /api/threads/{thread_id}/convert": Call({"to": "full"}),
    "GET /api/threads/{thread_id}/runs": Call(shows=True),
    "POST /api/threads/{thread_id}/runs": Call({"input": RUN["input"]}),
    "POST /api/threads/{thread_id}/runs/stream": Call(RUN, shows=True),
    "POST /api/threads/{thread_id}/runs/wait": Call(RUN, shows=True),
    "GET /api/threads/{thread_id}/runs/{run_id}": Call(shows=True),
    "POST /api/threads/{thread_id}/runs/{run_id}/cancel": CANCEL,
    "GET /api/threads/{thread_id}/runs/{run_id}/join": Call(shows=True),
    "GET /api/threads/{thread_id}/runs/{run_id}/stream": Call(
        query={"action": "interrupt"}, pending=True, spends=True
    ),
    "POST /api/threads/{thread_id}/runs/{run_id}/stream": Call(shows=True),
    "POST /api/threads/{thread_id}/turns": Call({"text": "Hello"}, spends=True),
    "POST /api/threads/{thread_id}/retry": Call({}, shows=True, spends=True),
    "POST /api/threads/{thread_id}/notes": Call({"text": "Mind this"}, spends=True),
    "GET /api/threads/{thread_id}/transcript": Call(shows=True),
    "GET /api/threads/{thread_id}/export": Call(shows=True),
    "POST /api/threads/{thread_id}/rename": Call({"title": ""}, shows=True),
    "POST /api/threads/{thread_id}/branches": Call({"message_id": "{answer_id}"}),
    "GET /api/threads/{thread_id}/events": Call(),
    "GET /api/events": Call(stranger=200, endless=True),
    "GET /api/usage": Call(query={"user": "alice", "group_by": "assistant_id"}, stranger=200),
    # The mailbox
    "POST /api/mailbox/pairs": Call({"thread_ids": ["{thread_id}", "{busy}"]}, shows=True),
    "DELETE /api/mailbox/routes/{route_id}": DELETE,
    "GET /api/threads/{thread_id}/mailbox/routes": Call(shows=True),
    "POST /api/threads/{thread_id}/mailbox/capability": Call(),
    "DELETE /api/threads/{thread_id}/mailbox/capability": Call(),
    # The console
    "GET /api/console/user": Call(stranger=200),
    "GET /api/console/threads/{thread_id}/prompt": Call(),
    "GET /api/console/threads/{thread_id}/edits": Call(),
    "GET /api/console/graphs": Call(stranger=200),
    "POST /api/console/markdown": Call({"texts": ["*a*"]}, stranger=200),
    "POST /api/console/threads": Call({"ids": ["{thread_id}"]}, stranger=200, shows=True),
    "GET /api/console/threads/{thread_id}": Call(shows=True),
    "GET /api/console/threads/{thread_id}/checkpoints": Call(),
    "GET /api/console/threads/{thread_id}/checkpoints/{checkpoint_id}/changes": Call(),
    "GET /api/console/threads/{thread_id}/checkpoints/{checkpoint_id}": Call(shows=True),
    "GET /api/console/threads/{thread_id}/graph": Call(),
    "GET /api/console/threads/{thread_id}/tasks": Call(),
    "GET /api/console/threads/{thread_id}/state": Call(shows=True),
    "POST /api/console/threads/{thread_id}/state": Call(
        {"patch": [{"op": "remove", "path": "/messages/0"}], "dry_run": True}, shows=True
    ),
    "GET /api/console/threads/{thread_id}/storage": Call(),
    "GET /api/console/threads/{thread_id}/usage": Call(),
    # Other protocols
    "POST /mcp": Call(RPC | {"method": "tools/list"}, stranger=200, shows=True),
    "GET /mcp": Call(stranger=405, absent=True),
    "POST /a2a/{assistant_id}": Call(RPC | {"method": "ListTasks"}),
    "GET /a2a/{assistant_id}": Call(shows=True),
    "GET /a2a/{assistant_id}/.well-known/agent-card.json": Call(shows=True),
    "GET /.well-known/agent-card.json": Call(query={"assistant_id": "{assistant_id}"}, shows=True),
    "POST /ag-ui/{assistant_id}": Call(
        {"threadId": "{thread_id}", "runId": "run", "messages": [PROMPT]}, shows=True
    ),
    "POST /ui/{namespace}": Call({"name": "card"}, absent=True),
    # The project's own
    "GET /mine": Call(stranger=200),
}

#: The WebSockets, each of which names a thread.
SOCKETS = {"/threads/{thread_id}/stream/events"}

#: The routes that the OpenAPI document leaves out. They are all public.
UNDOCUMENTED = {
    *("GET /", "GET /docs", "GET /docs/assets/{name}", "GET /openapi.json"),
    *("GET /console", "GET /console/threads/{thread_id}", "GET /console/static/{version}/{name}"),
    "GET /ui/{namespace}/{name}",
    *("HEAD /", "HEAD /ok", "HEAD /ready"),
}


def attempt(server, route, ids, headers):
    """Return the status and the text of the answer."""
    call = CALLS[route]
    if call.pending:
        ids = ids | {"thread_id": ids["busy"], "run_id": ids["pending"]}
    text = json.dumps([route, call.body, call.query])
    route, body, query = json.loads(re.sub(r"\{(\w+)\}", lambda name: ids[name[1]], text))
    with server.http.stream(*route.split(), json=body, params=query, headers=headers) as response:
        is_open = call.endless and response.is_success
        return response.status_code, "" if is_open else response.read().decode()
