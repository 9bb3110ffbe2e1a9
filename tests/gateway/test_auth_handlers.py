"""How a project's `Auth` is called, and what is made of its answers."""

import asyncio
import base64
import re
import sys
import uuid
from contextlib import asynccontextmanager
from dataclasses import dataclass
from types import ModuleType

import httpx
import pytest
import structlog
from fastapi import FastAPI, HTTPException
from langgraph.graph import StateGraph
from langgraph_sdk import Auth
from langgraph_sdk.runtime import ServerRuntime
from support.in_process import without_logs

from app.gateway.application import attach, create_app
from app.gateway.auth.rules import public
from app.gateway.routing import make_router
from app.gateway.site import create_site
from deerflow.config.app_config import AppConfig
from deerflow.config.project import Project
from deerflow.errors import ConfigError
from deerflow.runtime.assembly import open_runtime
from deerflow.runtime.auth.policy import Policy
from deerflow.runtime.graphs.factories import as_factory
from deerflow.runtime.graphs.registry import GraphRegistry

KEY = "k" * 32
RUN = {"assistant_id": "echo", "input": {}}
ITEM = {"namespace": ["notes"], "key": "a", "value": {}}


async def echo(state, config, runtime):
    user = runtime.server_info.user
    await runtime.store.aput(("notes",), "by the graph", {})
    return {"user": user and dict(user), "model": config["configurable"].get("model")}


GRAPH = StateGraph(dict).add_node(echo).add_edge("__start__", "echo").compile()


async def note_and_end(state, runtime):
    await runtime.store.aput(("notes",), "by an edge", {})
    return "__end__"


async def noting(runtime: ServerRuntime):
    await runtime.store.aput(("notes",), "by the factory", {})
    graph = StateGraph(dict).add_node("step", lambda state: state).add_edge("__start__", "step")
    return graph.add_conditional_edges("step", note_and_end)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Run `scenario(send)` against the real application, with `auth` as its project's."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    @asynccontextmanager
    async def site(auth, router, custom, server, keys):
        monkeypatch.setitem(sys.modules, "the_auth", module := ModuleType("the_auth"))
        module.auth = auth
        if auth:
            keys["auth"] = {"path": "the_auth:auth"} | keys.pop("settings", {})
        project = Project.model_validate({"file": tmp_path / "f", "graphs": {"echo": "a:b"}} | keys)
        database = {"url": f"sqlite:///{tmp_path / 'threads.db'}"}
        config = AppConfig.model_validate({"database": database, "server": server or {}})
        api = create_app(project.http)
        if router:
            api.include_router(router)
        app = create_site(api, custom, project.http, config.server)
        async with open_runtime(
            config,
            project,
            GraphRegistry({"echo": as_factory(GRAPH), "noting": as_factory(noting)}),
        ) as made:
            attach(api, made)
            transport = httpx.ASGITransport(app)
            async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
                yield http

    def run(auth, *, router=None, custom=None, server=None, **keys):
        async def main(scenario):
            async with site(auth, router, custom, server, keys) as http:

                def send(user, route, body=None, **headers):
                    headers = {name.replace("_", "-"): value for name, value in headers.items()}
                    headers |= {"authorization": user} if user else {}
                    return http.request(*route.split(), json=body, headers=headers)

                await scenario(send)

        def start(scenario):
            with without_logs():
                asyncio.run(main(scenario))

        return start

    return run


def by_name():
    """Return an `Auth` for which the header `Authorization` is the user's name."""
    auth = Auth()

    @auth.authenticate
    async def authenticate(authorization):
        return authorization

    return auth


def owners_only():
    auth = by_name()

    @auth.on
    async def owner(ctx, value):
        return {"owner": ctx.user.identity}

    return auth


def test_authenticate_gets_what_it_names_and_may_be_sync(served):
    auth, calls = Auth(), []

    @auth.authenticate
    def authenticate(request, body, path, method, path_params, query_params, headers, other=1):
        calls.append([body, path, method, path_params, dict(query_params), headers[b"x-who"]])
        return request.headers["x-who"]

    @served(auth, http={"mount_prefix": "/v1"})
    async def _(send):
        body = RUN | {"if_not_exists": "create"}
        response = await send(None, "POST /v1/threads/t/runs/wait?a=b", body, x_who="ada")
        assert response.json()["user"]["identity"] == "ada"  # so the route got the body too
        path = "/threads/t/runs/wait"
        assert calls == [[body, path, "POST", {"thread_id": "t"}, {"a": "b"}, b"ada"]]


def test_a_user_is_an_id_a_mapping_or_an_object_and_anything_else_is_refused(served):
    @dataclass
    class Cluster:
        identity: str
        org: str

        def is_staff(self):
            return True

    answers = {
        "object": Cluster("ada", "acme"),
        "studio": Auth.types.StudioUser("dev", is_authenticated=True),
        "none": None,
        "true": True,
        "nameless": {"permissions": ["admin"]},
        "guest": {"identity": "guest", "is_authenticated": False},
        "raises": ValueError("the token hunter2 has expired"),
        "fastapi": HTTPException(402, "Pay first"),
    }
    auth = Auth()

    @auth.authenticate
    async def authenticate(authorization):
        if isinstance(answer := answers[authorization], Exception):
            raise answer
        return answer

    @auth.on
    async def staff(ctx, value):
        return isinstance(ctx.user, Auth.types.StudioUser) or ctx.user.is_staff()

    @served(auth)
    async def _(send):
        with structlog.testing.capture_logs() as logs:
            got = {name: await send(name, "POST /threads/count") for name in answers}
        assert "ValueError" in str(logs)
        assert [each.status_code for each in got.values()] == [200, 200, *[401] * 5, 402]
        assert "ValueError" in got["raises"].text
        assert "hunter2" not in got["raises"].text + str(logs)
        assert (await send("object", "POST /runs/wait", RUN)).json()["user"] == {
            "identity": "ada",
            "display_name": "ada",
            "org": "acme",
            "permissions": [],
            "is_authenticated": True,
        }


def test_only_the_most_specific_handler_is_asked(served):
    auth, asked = by_name(), []

    def handler(name):
        async def note(ctx, value):
            asked.append((name, f"{ctx.resource}.{ctx.action}", value))

        return note

    auth.on(handler("all"))
    auth.on(actions="search")(handler("action"))
    auth.on.threads(handler("resource"))
    auth.on.threads.create(handler("both"))
    thread_id = uuid.uuid4()

    @served(auth)
    async def _(send):
        await send("ada", "POST /threads", {"thread_id": str(thread_id)})
        for route in ("POST /threads/search", "POST /assistants/search", "GET /assistants/echo"):
            await send("ada", route)
        await send("ada", "DELETE /threads/named/runs/r")
        assert [each[:2] for each in asked] == [
            ("both", "threads.create"),
            ("resource", "threads.search"),
            ("action", "assistants.search"),
            ("all", "assistants.read"),
            ("resource", "threads.delete"),
        ]
        assert asked[0][2] == {"thread_id": thread_id, "metadata": {}, "if_exists": "raise"}
        assert asked[4][2] == {"thread_id": "named", "run_id": "r"}


def test_a_handler_that_refuses_or_is_broken_lets_nobody_in(served):
    outcomes = {
        "false": (False, 403, "threads.create"),
        "assertion": (AssertionError("Staff only"), 403, "Staff only"),
        "exception": (Auth.exceptions.HTTPException(429, "Slow down"), 429, "Slow down"),
        "crash": (KeyError("hunter2"), 500, "raised KeyError"),
        "text": ("yes", 500, "not a str"),
        "operator": ({"owner": {"$ne": "bob"}}, 500, "$ne"),
        "choice": ({"$or": [{"owner": "a"}, {"team": "b"}]}, 403, "would not be yours"),
    }
    auth = by_name()

    @auth.on.threads.create
    async def decide(ctx, value):
        if isinstance(outcome := outcomes[ctx.user.identity][0], Exception):
            raise outcome
        return outcome

    @served(auth)
    async def _(send):
        for name, (_, status, words) in outcomes.items():
            response = await send(name, "POST /threads")
            assert (response.status_code, words in response.text) == (status, True), response.text
            assert "hunter2" not in response.text
        by_a_run = await send("false", "POST /threads/t/runs", RUN | {"if_not_exists": "create"})
        assert by_a_run.status_code == 403
        assert (await send("false", "POST /threads/count")).json() == 0


def test_a_filter_alone_gives_things_an_owner_and_keeps_it(served):
    @served(owners_only())
    async def _(send):
        planted = {"metadata": {"owner": "bob"}, "graph_id": "echo", "schedule": "@yearly", **RUN}
        del planted["assistant_id"]
        for path, more in [("threads", {}), ("assistants", {}), ("runs/crons", RUN)]:
            made = (await send("ada", f"POST /{path}", planted | more)).json()
            assert made["metadata"] == {"owner": "ada"}
            route = f"PATCH /{path}/{next(made[key] for key in made if key.endswith('_id'))}"
            refusal = await send("ada", route, {"metadata": {"owner": "bob"}})
            assert (refusal.status_code, "metadata.owner" in refusal.text) == (403, True)
            kept = await send("ada", route, {"metadata": {"owner": "ada", "title": "Mine"}})
            assert kept.json()["metadata"] == {"owner": "ada", "title": "Mine"}
        unscoped = await send("ada", "PUT /store/items", ITEM)
        assert (unscoped.status_code, "@auth.on.store" in unscoped.text) == (403, True)
        assert "user" in (await send("ada", "POST /runs/wait", RUN)).json()  # whose graph stores


def test_of_those_who_race_for_one_id_only_one_gets_in(served):
    auth, names = by_name(), ["ada", "bob", "cy", "dee"]
    together = asyncio.Barrier(len(names))

    @auth.on.threads
    async def owner(ctx, value):
        if ctx.action == "create":  # by now, each has seen that there is no such thread
            await together.wait()
        return {"owner": ctx.user.identity}

    @served(auth)
    async def _(send):
        for route, body in [
            ("POST /threads/one/runs", RUN | {"if_not_exists": "create"}),
            ("POST /threads", {"thread_id": "two", "if_exists": "do_nothing"}),
        ]:
            answers = await asyncio.gather(*(send(name, route, body) for name in names))
            assert sum(answer.is_success for answer in answers) == 1


def test_a_handler_may_change_a_runs_settings(served):
    auth = by_name()

    @auth.on.threads.create_run
    async def choose(ctx, value):
        value["kwargs"]["config"]["configurable"]["model"] = f"for {ctx.user.identity}"

    @served(auth)
    async def _(send):
        wish = {"model": "the dearest"}
        for given in ({}, {"context": wish}, {"config": {"configurable": wish}}):
            assert (await send("ada", "POST /runs/wait", RUN | given)).json()["model"] == "for ada"


@pytest.mark.parametrize("is_scoped", [True, False])
def test_a_store_handler_binds_graphs_unless_that_is_switched_off(served, is_scoped):
    auth = by_name()

    @auth.on.store
    async def own(ctx, value):
        assert value["namespace"][0] == ctx.user.identity, "Not your namespace"

    @served(auth, settings={"scope_graph_store": is_scoped})
    async def _(send):
        assert (await send("ada", "PUT /store/items", ITEM)).status_code == 403
        assert (
            "Not your namespace" in (await send("ada", "POST /runs/wait", RUN)).text
        ) == is_scoped


@pytest.mark.parametrize("is_scoped", [True, False])
def test_that_switch_also_holds_for_edges_in_an_update_and_factories_in_a_read(served, is_scoped):
    auth, asked = by_name(), []

    @auth.on.store
    async def note(ctx, value):
        asked.append(value["key"])

    @served(auth, settings={"scope_graph_store": is_scoped})
    async def _(send):
        await send("ada", "POST /threads", {"thread_id": "t", "metadata": {"graph_id": "noting"}})
        assert (await send("ada", "GET /threads/t/state")).is_success
        assert asked == ["by the factory"] * is_scoped
        update = await send("ada", "POST /threads/t/state", {"values": {"a": 1}, "as_node": "step"})
        assert update.is_success
        assert ("by an edge" in asked) == is_scoped


def test_turn_events_that_no_filter_can_vouch_for_are_not_sent(served):
    """The thread is deleted just as its first event is checked, so nobody can tell whose it is."""
    auth, on_read = by_name(), []

    @auth.on
    async def own(ctx, value):
        if ctx.action == "read" and on_read and (step := on_read.pop(0)):
            await step()
        return {"owner": ctx.user.identity}

    @served(auth)
    async def _(send):
        await send("ada", "POST /threads", {"thread_id": "t"})
        await send("ada", "POST /threads/t/runs/wait", RUN)
        on_read.extend([None, lambda: send("ada", "DELETE /threads/t")])  # the request, the event
        stream = await send("ada", "GET /api/threads/t/events", accept="text/event-stream")
        assert re.findall(r"event: (\S+)", stream.text) == ["thread.deleted"]


def test_a_new_route_is_closed_until_it_says_otherwise(served):
    router = make_router("New", "/api")

    @router.get("/threads/{thread_id}/turns")
    @router.get("/everything")
    async def unmarked():
        return "shown"

    @router.post("/threads/{thread_id}/mail")
    @public
    async def marked():
        return "open"

    @served(owners_only(), router=router)
    async def _(send):
        await send("ada", "POST /threads", {"thread_id": "t"})
        for route, statuses in [
            ("GET /api/threads/t/turns", [401, 404, 200]),
            ("GET /api/threads/t/turns/", [401, 404, 200]),
            ("GET /api/everything", [401, 403, 403]),
        ]:
            assert [(await send(u, route)).status_code for u in (None, "bob", "ada")] == statuses
        assert (await send(None, "POST /api/threads/t/mail")).json() == "open"


@pytest.mark.parametrize("guards_own", [False, True])
def test_by_default_a_projects_middleware_comes_first(served, guards_own):
    custom = FastAPI()
    custom.get("/own")(lambda: "shown")

    @custom.middleware("http")
    async def from_cookie(request, call_next):
        if name := request.cookies.get("name"):
            request.scope["headers"].append((b"authorization", name.encode()))
        return await call_next(request)

    @served(by_name(), custom=custom, http={"enable_custom_route_auth": guards_own})
    async def _(send):
        for route, anonymous in [("GET /info", 401), ("GET /own", 401 if guards_own else 200)]:
            assert (await send(None, route)).status_code == anonymous
            assert (await send(None, route, cookie="name=ada")).status_code == 200


def test_the_cache_never_takes_one_caller_for_another(served):
    auth, calls = Auth(), []

    @auth.authenticate
    async def authenticate(authorization):
        calls.append(authorization)
        return authorization != "wrong" and authorization

    @served(auth, settings={"cache": {"cache_keys": ["X-Org"], "max_size": 2}})
    async def _(send):
        for name in ("ada", "ada", "wrong", "wrong", "bob", "ada", "cy", "ada"):
            response = await send(name, "GET /info", x_org="acme")
            assert response.is_success == (name != "wrong")
        assert calls == ["ada", "wrong", "wrong", "bob", "cy", "ada"]

    @served(auth, settings={"cache": {"ttl_seconds": 0.01}})
    async def _(send):
        for _ in range(2):
            await send("dee", "GET /info")
            await asyncio.sleep(0.02)
        assert calls.count("dee") == 2


def test_the_openapi_document_has_the_projects_security(served):
    given = {
        "securitySchemes": {"OAuth2": {"type": "oauth2", "flows": {}}},
        "security": [{"OAuth2": ["me"]}],
        "paths": {"/threads": {"POST": [{"OAuth2": ["write"]}]}},
    }

    @served(by_name(), settings={"openapi": given})
    async def _(send):
        document = (await send(None, "GET /openapi.json")).json()
        schemes = document["components"]["securitySchemes"]
        assert schemes.pop("MailboxCapability")["name"] == "X-Mailbox-Capability"
        assert schemes == given["securitySchemes"]
        inbox = document["paths"]["/api/mailbox/inbox"]["get"]
        assert inbox["security"] == [{"MailboxCapability": []}]
        assert document["security"] == given["security"]
        assert document["paths"]["/threads"]["post"]["security"] == [{"OAuth2": ["write"]}]
        assert document["paths"]["/ok"]["get"]["security"] == []
        assert "security" not in document["paths"]["/runs"]["post"]


def test_an_auth_that_cannot_work_stops_the_start(served):
    greedy = Auth()
    greedy.authenticate(lambda token: token)
    for auth, cause in [
        (Auth(), "no @auth.authenticate"),
        ("text", "not a str"),
        (greedy, "token"),
    ]:
        with pytest.raises(ConfigError, match=rf"auth\.path: .*{cause}"):
            served(auth)(None)


def test_actions_without_a_handler_and_handlers_without_an_action_get_a_warning():
    async def allow(ctx, value):
        return True

    auth = by_name()
    auth.on(resources=["threads", "assistants", "crons", "runs"])(allow)
    unguarded, unused = Policy(auth).warnings()
    assert "no handler for store.put, store.get" in unguarded
    assert "runs.*, which is never asked" in unused
    assert list(Policy(owners_only()).warnings()) == []


def test_an_api_key_opens_everything_and_nothing_else_does(served):
    basic = base64.b64encode(f"anyone:{KEY}".encode()).decode()

    @served(None, server={"api_keys": ["another-key-of-the-server", KEY]})
    async def _(send):
        assert (await send(None, "POST /runs/wait", RUN, x_api_key=KEY)).json()["user"] is None
        for given in (f"Bearer {KEY}", f"Basic {basic}"):
            assert (await send(given, "GET /info", x_api_key="of LangSmith")).status_code == 200
        for given in (None, "Bearer ", f"Bearer {KEY}x", KEY, "Basic =x=", b"Basic \xe9"):
            refusal = await send(given, "POST /threads/search", x_auth_scheme="langsmith")
            assert (refusal.status_code, refusal.headers["www-authenticate"]) == (401, "Bearer")
        page = await send(None, "GET /info", accept="text/html")
        assert page.headers["www-authenticate"].startswith("Basic")
        assert (await send(None, "GET /ok")).status_code == 200
        assert {"ApiKey": []} in (await send(None, "GET /openapi.json")).json()["security"]
