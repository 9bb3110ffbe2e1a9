"""The official Python clients: every method, the async client, and `RemoteGraph`."""

import asyncio
import inspect
from functools import partial

import httpx
import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.pregel.remote import RemoteException, RemoteGraph
from langgraph.types import Command
from langgraph_sdk import get_client
from langgraph_sdk.client import LangGraphClient, SyncLangGraphClient
from support import talking
from support.talking import new_thread, texts, user

server = talking.server_fixture()

#: For each parameter that a method requires. No such thread, run or cron exists.
ARGUMENTS = {
    "assistant_id": "absent",
    "cron_id": "absent",
    "graph_id": "absent",
    "run_id": "absent",
    "thread_id": "absent",
    "thread_ids": [],
    "key": "key",
    "metadata": {},
    "namespace": ["absent"],
    "namespace_prefix": ["absent"],
    "payloads": [{"assistant_id": "absent"}],
    "schedule": "0 0 * * *",
    "value": {},
    "values": {},
    "version": 1,
}
#: The arguments with which a method takes another route.
VARIANTS = {
    "assistants.get_subgraphs": [{"namespace": "child"}],
    "threads.get_state": [{"checkpoint_id": "x"}, {"checkpoint": {"checkpoint_id": "x"}}],
    **{f"runs.{name}": [{"thread_id": None}] for name in ("create", "stream", "wait")},
}


class SentError(BaseException):
    """Ends a call at its first request, past any retry of the SDK's."""


def calls_of(client):
    for resource, methods in vars(client).items():
        if resource == "http":
            continue
        for name, method in inspect.getmembers(methods, inspect.ismethod):
            if name.startswith("_"):
                continue
            parameters = inspect.signature(method).parameters.values()
            needed = [p for p in parameters if p.default is p.empty]
            required = {p.name: ARGUMENTS[p.name] for p in needed if p.kind != p.KEYWORD_ONLY}
            named = {p.name: ARGUMENTS[p.name] for p in needed if p.kind == p.KEYWORD_ONLY}
            for variant in [{}, *VARIANTS.get(f"{resource}.{name}", [])]:
                given = {key: value for key, value in variant.items() if key in required}
                more = named | {key: value for key, value in variant.items() if key not in required}
                yield f"{resource}.{name}", partial(method, *(required | given).values(), **more)


async def exhaust(result):
    if inspect.isawaitable(result):
        result = await result
    if hasattr(result, "__anext__"):
        await anext(result)
    else:
        next(result)


def requests_of(client_class, http_class):
    """Return the request that each public method sends."""
    sent = []

    def record(request):
        raise SentError(request)

    client = client_class(http_class(transport=httpx.MockTransport(record), base_url="http://x"))

    async def walk():
        for name, call in calls_of(client):
            if name == "threads.stream":  # a session, which has a test of its own below
                continue
            with pytest.raises(SentError) as caught:
                await exhaust(call())
            sent.append((name, caught.value.args[0]))

    asyncio.run(walk())
    return sent


def lacks_route(http, method, path, content=None):
    with http.stream(method, path, content=content) as answer:
        if answer.status_code < 400:
            return False
        answer.read()
        return answer.status_code in (405, 500) or answer.json() == {"detail": "Not Found"}


@pytest.mark.parametrize(
    "classes", [(SyncLangGraphClient, httpx.Client), (LangGraphClient, httpx.AsyncClient)]
)
def test_every_method_of_the_sdk_has_its_route(shared_server, classes):
    http, sent = shared_server("core").http, requests_of(*classes)
    assert len(sent) > 45
    assert lacks_route(http, "GET", "/threads/absent/nothing")
    assert lacks_route(http, "PUT", "/threads")
    lacking = [
        name
        for name, request in sent
        if lacks_route(http, request.method, request.url.raw_path.decode(), request.content)
    ]
    assert lacking == []


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_session_of_the_thread_protocol_has_its_routes(shared_server):
    server = shared_server("core")
    with server.sdk.threads.stream(assistant_id="chat") as session:
        session.run.start(input=user("sync"))
        assert texts(session.output) == ["sync", "echo sync"]

    async def talk():
        async with (
            get_client(url=server.url, api_key=None) as sdk,
            sdk.threads.stream(assistant_id="chat") as session,
        ):
            await session.run.start(input=user("async"))
            return await session.output

    assert texts(asyncio.run(talk())) == ["async", "echo async"]


def test_the_async_client_holds_conversations_side_by_side(server):
    async def talk(sdk, text):
        thread = (await sdk.threads.create())["thread_id"]
        parts = sdk.runs.stream(thread, "approval", input=user(text), version="v2")
        assert [part async for part in parts][-1]["interrupts"][0]["value"] == "go on?"
        run = await sdk.runs.create(thread, "approval", command={"resume": text})
        await sdk.runs.join(thread, run["run_id"])
        return texts((await sdk.threads.get_history(thread))[0]["values"])

    async def talk_at_once():
        async with get_client(url=server.url, api_key=None) as sdk:
            return await asyncio.gather(*(talk(sdk, text) for text in "abcde"))

    assert asyncio.run(talk_at_once()) == [[text, f"answer {text}", "done"] for text in "abcde"]


def remote(server, graph):
    config = {"configurable": {"thread_id": new_thread(server.sdk)}}
    return RemoteGraph(graph, sync_client=server.sdk), config


def test_a_remote_graph_is_invoked_streamed_and_drawn(server):
    graph, config = remote(server, "steps")
    assert texts(graph.invoke(user("stateless"))) == ["stateless", "before", "after"]
    updates = graph.stream(user("hi"), config, stream_mode="updates")
    assert [name for update in updates for name in update] == ["before", "pause", "after"]
    assert set(graph.get_graph().nodes) == {"__start__", "before", "pause", "after", "__end__"}
    with pytest.raises(RemoteException, match="asked to fail"):
        remote(server, "chat")[0].invoke(user("fail"))


def test_a_remote_graphs_state_is_paged_edited_and_replayed(server):
    graph, config = remote(server, "chat")
    for text in "ab":
        graph.invoke(user(text), config)
    history = list(graph.get_state_history(config))
    assert graph.get_state(config) == history[0]
    assert list(graph.get_state_history(config, before=history[1].config, limit=2)) == history[2:4]
    edited = graph.update_state(history[4].config, user("edited"), as_node="__start__")
    assert graph.get_state(edited).next == ("reply",)
    assert texts(graph.invoke(None, edited)) == ["a", "edited", "echo edited"]


def test_a_remote_graphs_interrupt_reaches_its_local_parent(server):
    child, config = remote(server, "approval")
    parent = StateGraph(MessagesState).add_node("child", child).add_edge(START, "child")
    parent = parent.compile(checkpointer=InMemorySaver())
    assert parent.invoke(user("hi"), config)["__interrupt__"][0].value == "go on?"
    assert child.get_state(config).next == ("ask",)
    assert texts(child.invoke(Command(resume="yes"), config)) == ["hi", "answer yes", "done"]


def test_a_remote_graph_works_asynchronously(server):
    async def talk():
        async with get_client(url=server.url, api_key=None) as sdk:
            graph, config = RemoteGraph("nested", client=sdk), remote(server, "nested")[1]
            await graph.ainvoke(user("hi"), config)
            state = await graph.aget_state(config, subgraphs=True)
            assert state.tasks[0].state.next == ("ask",)
            parts = graph.astream(Command(resume=1), config, stream_mode="updates", subgraphs=True)
            return [(len(namespace), *update) async for namespace, update in parts]

    assert asyncio.run(talk()) == [(1, "ask"), (1, "pause"), (1, "act"), (0, "child")]
