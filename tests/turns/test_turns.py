"""The routes for conversations, on a server in each mode."""

import os
import uuid
from contextlib import ExitStack

import pytest
from support.conversations import Chat, listening
from support.databases import new_postgres_database
from support.fake_model import Fail, Say
from support.servers import Server, eventually
from support.streams import Thread, data_of, is_ending, through
from support.talking import user

KINDS = ["echo", "added", "replaced"]


@pytest.fixture(scope="module", params=["full", "delta"])
def server(request, tmp_path_factory, fake_model):
    with ExitStack() as stack:
        is_postgres = request.param == "delta" and os.environ.get("POSTGRES_URL")
        url = stack.enter_context(new_postgres_database()) if is_postgres else None
        folder, env = tmp_path_factory.mktemp("server"), fake_model.environment()
        yield stack.enter_context(
            Server("turns", folder, mode=request.param, database=url, env=env)
        )


def talked(server, graph, *prompts):
    chat = Chat(server, graph)
    for text in prompts:
        assert chat.say(text) == {"outcome": "completed"}
    return chat


def echoed(*prompts):
    return [text for prompt in prompts for text in (prompt, f"echo {prompt}")]


def waiting(chat, text="wait"):
    run_id = chat.start(text)
    eventually(lambda: chat.events("waiting", run_id))
    return run_id


def title_of(chat):
    found = chat.server.http.post("/api/threads/search", json={"limit": 3}).json()
    return next(t["values"].get("title") for t in found if t["thread_id"] == chat.id)


# Turns and their events


def test_a_retry_that_names_an_older_prompt_is_refused_unless_it_is_a_repeat(server):
    chat = talked(server, "echo", "one", "two")
    older, last = (row["id"] for row in chat.rows() if row["role"] == "user")
    chat.post("retry", {"prompt_id": older, "text": "edited"}, 409)
    assert chat.texts() == echoed("one", "two")
    chat.headers = {"Idempotency-Key": uuid.uuid4().hex}
    started = chat.post("retry", {"prompt_id": last}, 202)
    chat.ending(started["run_id"])
    assert chat.post("retry", {"prompt_id": last}, 202) == started


def test_a_patch_is_an_event_only_if_it_changes_the_title(server):
    chat = Chat(server, "echo")
    for metadata in ({"title": "New"}, {"title": "New"}, {"other": 1}):
        server.http.patch(chat.path, json={"metadata": metadata})
    assert [event["data"] for event in chat.events("thread.renamed")] == [{"title": "New"}]


@pytest.mark.parametrize("graph", KINDS)
def test_turns_work_whatever_the_reducer(server, graph):
    chat = talked(server, graph, "Grüß Gott", "你好")
    chat.post("notes", {"text": "Merk dir: ß"})
    assert chat.texts() == [*echoed("Grüß Gott", "你好"), "Merk dir: ß"]
    rows = chat.rows()
    assert [row["role"] for row in rows] == ["user", "assistant"] * 2 + ["user"]
    assert [row["note"] for row in rows] == [False] * 4 + [True]
    assert len({row["id"] for row in rows}) == 5
    long = talked(server, graph, *"abcdef")
    assert {run["llm_call_count"] for run in long.get("runs")} == {1}
    assert chat.status() == "idle"


def test_a_turn_picks_its_assistant_and_refuses_what_cannot_work(server, fake_model):
    fake_model.script("Servus")
    chat = Chat(server)
    assert chat.post("turns", {"text": "Hallo ü"}, 202)["text"] == "Hallo ü"
    eventually(lambda: chat.events("turn.ended"))
    chat.ending(chat.post("turns", {"text": "a", "assistant_id": "echo"}, 202)["run_id"])
    chat.say("b")
    assert chat.texts() == ["Hallo ü", "Servus", *echoed("a", "b")]
    for route in ("turns", "notes", "retry"):
        for text in ("", " \n", 5, ["a"], None):
            assert "text" in chat.post(route, {"text": text}, 400)["detail"]
        Chat(server, thread_id="unknown").post(route, {"text": "a"}, 404)
    chat.post("turns", {"text": "a", "assistant_id": "nobody"}, 422)
    for route in ("turns", "notes"):
        assert "no `messages`" in Chat(server, "counter").post(route, {"text": "a"}, 400)["detail"]
    for route in ("transcript", "export", "events"):
        assert server.http.get(f"/api/threads/unknown/{route}").status_code == 404


def test_a_running_turn_refuses_other_writers_but_not_a_new_name(server):
    chat = talked(server, "echo", "eins")
    run_id = waiting(chat)
    for route in ("turns", "retry", "notes"):
        assert "busy" in chat.post(route, {"text": "zwei"}, 409)["detail"]
    assert chat.post("rename", {"title": "Läuft"}) == {"title": "Läuft"}
    assert chat.texts() == [*echoed("eins"), "wait"]
    live = chat.get("events", after="live")["events"]
    assert [e["type"] for e in live] == ["turn.started", "waiting", "thread.renamed"]
    assert chat.stop(run_id) == {"outcome": "cancelled"}
    assert chat.get("events", after="live") == {"events": []}


def test_a_repeated_request_makes_one_turn(server):
    chat = Chat(server, "echo")
    for route, body in [("turns", {"text": "eins"}), ("retry", {})]:
        chat.headers = {"Idempotency-Key": route}
        first = chat.post(route, body, 202)
        chat.ending(first["run_id"])
        assert chat.post(route, body, 202) == first
    assert len(chat.events("turn.started")) == 2


def test_a_retry_has_what_came_with_its_prompt(server):
    chat = Chat(server, "echo", thread_id=server.sdk.threads.create()["thread_id"])
    for name in "ä", "ö":  # the first turn has no checkpoint before its input
        server.sdk.runs.wait(chat.id, "echo", input={"messages": "lies", "files": {name: "ü"}})
        chat.retry()
        chat.retry(text="neu")
        assert chat.values()["files"][name] == "ü" and "lies" not in chat.values()["files"]
    assert chat.texts() == echoed("neu", "neu")


@pytest.mark.parametrize("bad", [{"messages": [{"text": "ü"}]}, {"messages": "x", "files": ["a"]}])
def test_an_input_that_a_reducer_refuses_leaves_the_thread_usable(server, bad):
    chat = talked(server, "echo", "eins")

    def fail():
        body = {"assistant_id": "echo", "input": bad}
        assert "__error__" in server.http.post(f"/threads/{chat.id}/runs/wait", json=body).json()

    fail()
    state = server.sdk.threads.get_state(chat.id)
    assert len(state["values"]["messages"]) == 2 and state["tasks"][0]["error"]
    assert chat.status() == "error" and chat.rows()[-1]["error"]
    assert server.sdk.threads.copy(chat.id)["status"] == "error"
    assert chat.say("zwei") == {"outcome": "completed"}
    fail()
    assert chat.retry(text="drei") == ("drei", "completed")
    fail()
    chat.post("notes", {"text": "Notiz"})
    fail()
    chat.post("state", {"values": {"title": "Titel"}})
    fail()
    server.sdk.threads.update_state(chat.id, {"messages": [("ai", "Nachtrag")]}, as_node="reply")
    said = [message["content"].partition(" #")[0] for message in chat.values()["messages"]]
    assert said == [*echoed("eins", "drei"), "Notiz", "Nachtrag"]


def test_every_run_starts_and_ends_once(server):
    chat, runs = Chat(server, "echo"), server.sdk.runs
    assert chat.say("emit")["outcome"] == "completed"
    assert chat.say("ask") == {"outcome": "interrupted"}
    assert "interrupt" in chat.post("notes", {"text": "a"}, 409)["detail"]
    failed = chat.start("fail")
    error = {"type": "kaputt", "message": "Es ging nicht: ü", "detail": [1]}
    error |= {"thread_id": chat.id, "run_id": failed}
    assert chat.ending(failed) == {"outcome": "error", "error": error}
    assert chat.stop(waiting(chat), "rollback") == {"outcome": "cancelled", "rolled_back": True}
    for action in ("interrupt", "rollback"):
        late = runs.create(chat.id, "echo", input=user("spät"), after_seconds=100)["run_id"]
        runs.cancel(chat.id, late, action=action)
        assert chat.ending(late)["outcome"] == "cancelled"
    events = chat.events()
    turns = [(e["type"], e["run_id"]) for e in events if e["type"].startswith("turn.")]
    assert turns == [(t, run) for _, run in turns[::2] for t in ("turn.started", "turn.ended")]
    assert len(turns) == 12
    assert [e["seq"] for e in events] == sorted({e["seq"] for e in events})
    assert (events[1]["type"], events[1]["data"]) == ("progress", {"stück": 1})
    assert chat.get("events", after=events[2]["seq"]) == {"events": events[3:]}
    assert chat.get("events", limit=2) == {"events": events[:2], "after": events[1]["seq"]}
    assert server.http.get(f"{chat.path}/events?after=x").status_code == 422


def test_an_emitted_event_is_also_on_the_custom_stream(server):
    parts = server.sdk.runs.stream(None, "echo", input=user("emit"), stream_mode="custom")
    assert [p.data for p in parts if p.event == "custom"] == [{"type": "progress", "stück": 1}]


def test_the_stream_of_events_replays_and_follows(server):
    chat = talked(server, "echo", "eins")
    first = chat.events()
    with listening(server, f"{chat.path}/events", {"Last-Event-ID": str(first[0]["seq"])}) as read:
        heard = [read()]
        chat.start("emit")
        heard += [read(), read(), read()]
        assert (chat.status(), chat.texts()) == ("idle", echoed("eins", "emit"))
        assert heard == chat.events()[1:]
        server.http.delete(chat.path)
        assert (read()["type"], read()) == ("thread.deleted", None)


def test_the_stream_of_all_threads_has_only_what_is_new(server):
    old = talked(server, "echo", "eins")
    with listening(server, "/api/events") as read:
        server.sdk.runs.wait(None, "echo", input=user("stateless"))
        new = Chat(server, "echo")
        assert read().items() >= {"thread_id": new.id, "type": "thread.created"}.items()
        old.say("emit")
        assert [read() for _ in range(3)] == [e | {"thread_id": old.id} for e in old.events()[2:]]
        new.post("rename", {"title": "Neu ü"})
        assert read().items() >= {"thread_id": new.id, "data": {"title": "Neu ü"}}.items()
        server.http.delete(new.path)
        assert read().items() >= {"thread_id": new.id, "type": "thread.deleted"}.items()
        server.sdk.runs.wait(new.id, "echo", input=user("wieder"), if_not_exists="create")
        assert [read()["type"] for _ in range(3)] == [
            "thread.created",
            "turn.started",
            "turn.ended",
        ]


# Failures and stops


@pytest.mark.parametrize("text", ["empty", "call", "result", "marker"])
def test_a_turn_without_an_answer_fails_where_that_is_asked_for(server, text):
    chat = Chat(server, "strict")
    parts = list(server.sdk.runs.stream(chat.id, "strict", input=user(text)))
    assert (parts[-1].event, parts[-1].data["error"]) == ("error", "no_final_answer")
    assert chat.events()[-1]["data"]["error"]["type"] == "no_final_answer"
    assert chat.status() == "error"
    assert chat.say("weiter") == {"outcome": "completed"}
    (failure,) = [row for row in chat.rows() if row["error"]]
    assert failure["failure"]["type"] == "no_final_answer"
    assert chat.texts()[-3:] == [failure["text"], *echoed("weiter")]
    assert Chat(server, "echo").say(text) == {"outcome": "completed"}


def test_text_after_a_marker_and_an_interrupt_are_no_failures(server):
    chat = talked(server, "strict", "marker und Text")
    assert chat.say("ask") == {"outcome": "interrupted"}
    asked = {"configurable": {"require_final_answer": True}}
    parts = server.sdk.runs.stream(None, "added", input=user("empty"), config=asked)
    assert list(parts)[-1].data["error"] == "no_final_answer"


def test_the_model_never_sees_a_failure_but_sees_notes(server, fake_model):
    script = fake_model.script("", Fail(401, "Schlüssel falsch"), "Endlich")
    chat = Chat(server)
    assert chat.say("eins")["error"]["type"] == "no_final_answer"
    assert chat.say("zwei")["outcome"] == "error"
    chat.post("notes", {"text": "Sprich Bairisch"})
    assert chat.say("drei") == {"outcome": "completed"}
    seen = script.requests[-1].text
    assert "Sprich Bairisch" in seen and "final answer" not in seen and "falsch" not in seen
    errors = [row["error"] for row in chat.rows()]
    assert errors == [False, False, True, False, True, False, False, False]
    copy = Chat(server, thread_id=server.sdk.threads.copy(chat.id)["thread_id"])
    assert copy.texts() == chat.texts()


def test_a_graph_that_cannot_be_built_leaves_a_failure_and_hides_nothing(server):
    chat = talked(server, "echo", "eins")
    run_id = chat.post("turns", {"text": "zwei", "assistant_id": "unbuildable"}, 202)["run_id"]
    assert "no such key" in chat.ending(run_id)["error"]["message"]
    assert chat.texts()[:2] == echoed("eins") and chat.rows()[2]["error"]
    fresh = Chat(server, "unbuildable")
    fresh.say("eins")
    assert [row["error"] for row in fresh.rows()] == [True]


@pytest.mark.parametrize("graph", ["lead_agent", "tool_node"])
def test_a_stop_keeps_the_streamed_text(server, fake_model, graph):
    script = fake_model.script(Say("Grüß dich, du", then="stall"), "Weiter")
    chat = Chat(server, graph)
    run_id = chat.start("Hallo")
    with listening(server, f"{chat.path}/runs/{run_id}/join") as read:
        while not isinstance(data := read(), list) or data[0]["content"] != " du":
            pass
    assert chat.stop(run_id) == {"outcome": "cancelled"}
    last = chat.rows()[-1]
    assert (last["id"], last["text"], last["cut_off"]) == (data[0]["id"], "Grüß dich, du", True)
    assert (chat.status(), chat.get("state")["next"]) == ("idle", [])
    assert chat.say("Und?") == {"outcome": "completed"}
    assert script.requests[-1].messages[-2]["content"] == "Grüß dich, du"


def test_the_thread_protocol_leaves_a_kept_reply_on_the_page(server, fake_model):
    fake_model.script(Say("Grüß dich", then="stall"))
    thread = Thread(server)
    run_id = thread.start("lead_agent", "Hallo")["result"]["run_id"]
    with thread.events() as events:
        through(events, lambda event: "' dich'" in str(event))
        server.sdk.runs.cancel(thread.id, run_id)
        last = data_of(through(events, is_ending), "values")[-1]
    assert [m["content"] for m in last["messages"]] == thread.texts() == ["Hallo", "Grüß dich"]


def test_a_stop_keeps_no_text_of_a_failed_attempt(server, fake_model):
    fake_model.script(Say("Halb gesagt", then="cut"), Fail(429, retry_after=25))
    chat = Chat(server)
    run_id = chat.start("Hallo")
    eventually(lambda: chat.events("model.retry")[2:])
    chat.stop(run_id)
    assert chat.texts() == ["Hallo"]


def test_a_stop_before_the_graph_starts_keeps_the_prompt(server):
    chat = Chat(server, "slowly_built")
    chat.stop(chat.start("wait eins"))
    assert (chat.texts(), chat.status()) == (["wait eins"], "idle")
    chat.stop(chat.post("retry", {"text": "wait zwei"}, 202)["run_id"])
    assert chat.texts() == ["wait zwei"]
    chat.retry(text="drei")
    assert chat.texts() == echoed("drei")


def test_a_plain_run_is_stopped_as_langgraph_leaves_it(server):
    chat = Chat(server, "echo")
    run_id = server.sdk.runs.create(chat.id, "echo", input=user("wait"))["run_id"]
    eventually(lambda: chat.events("waiting"))
    chat.stop(run_id)
    assert chat.get("state")["next"] == ["reply"]


@pytest.mark.parametrize(
    ("graph", "how"), [("tool_node", "slowly"), ("tool_tasks", "slowly"), ("tool_tasks", "badly")]
)
def test_finished_tools_are_kept_and_open_calls_closed(server, fake_model, graph, how):
    calls = [("work", {"how": "quickly"}), ("work", {"how": how})]
    script = fake_model.script(Say("Moment", calls=calls), "Gut")
    chat = Chat(server, graph)
    run_id = chat.start("Los")
    eventually(lambda: chat.events("working"))
    if how == "slowly":
        chat.stop(run_id)
        server.sdk.runs.wait(chat.id, graph, input=user("Weiter"))
    else:
        assert chat.ending(run_id)["outcome"] == "error"
        assert chat.say("Weiter") == {"outcome": "completed"}
    results = [row for row in chat.rows() if row["tool_result"]]
    assert [(row["exit"], row["cut_off"]) for row in results] == [(0, False), (1, True)]
    assert results[0]["out"] == "fertig ✓" and "fertig ✓" in script.requests[-1].text
    assert chat.texts()[-1] == "Gut"
    assert sum(row["error"] for row in chat.rows()) == (how == "badly")


# Retry


@pytest.mark.parametrize("graph", KINDS)
def test_retry_is_a_fork(server, graph):
    assert "nothing to retry" in Chat(server, graph).post("retry", {}, 409)["detail"]
    chat = talked(server, graph, "erstes ü")
    assert chat.retry() == ("erstes ü", "completed")
    chat.say("zweites")
    before = chat.rows()
    assert chat.retry() == ("zweites", "completed")
    assert chat.rows()[:2] == before[:2] and chat.rows()[3]["text"] != before[3]["text"]
    assert chat.retry(text="anders 你") == ("anders 你", "completed")
    assert chat.texts() == echoed("erstes ü", "anders 你")
    assert before[3]["text"] in str(chat.post("history", {"limit": 100}))
    if graph == "echo":
        assert list(chat.values()["files"]) == ["erstes ü", "anders 你"]


@pytest.mark.parametrize("graph", KINDS)
@pytest.mark.parametrize("pruned", [False, True])
def test_a_repeated_retry_gets_the_answer_of_the_first(server, graph, pruned):
    chat = talked(server, graph, "eins")
    if pruned:
        chat.prune()
    keyed = Chat(server, thread_id=chat.id, headers={"Idempotency-Key": chat.id})
    first = keyed.post("retry", {}, 202)
    chat.ending(first["run_id"])
    chat.say("zwei")
    assert keyed.post("retry", {}, 202) == first == {"run_id": first["run_id"], "text": "eins"}
    assert chat.texts() == echoed("eins", "zwei")


def test_retry_skips_notes_and_tool_results_and_keeps_the_notes(server):
    chat = Chat(server, "echo")
    chat.post("notes", {"text": "vorher"})
    assert "nothing to retry" in chat.post("retry", {}, 409)["detail"]
    chat.say("result")
    chat.post("notes", {"text": "nachher"})
    assert chat.retry()[0] == "result"
    assert chat.texts() == ["vorher", "nachher", "result", "Moment", "für dich"]


@pytest.mark.parametrize("graph", KINDS)
def test_retry_after_an_error_a_stop_an_interrupt_and_a_prune(server, graph):
    chat = talked(server, graph, "eins")
    chat.say("fail")
    assert chat.retry(text="ask") == ("ask", "interrupted")
    run_id = chat.post("retry", {"text": "wait"}, 202)["run_id"]
    eventually(lambda: chat.events("waiting"))
    chat.stop(run_id)
    chat.retry(text="zwei")
    assert chat.texts() == echoed("eins", "zwei")
    for text in ("drei", "vier"):
        chat.prune()
        old = chat.rows()[-1]["text"]
        chat.retry(text=text)
        assert chat.texts() == echoed("eins", text)
        assert old in str(chat.post("history", {"limit": 100}))
    chat.retry()
    assert chat.texts() == echoed("eins", "vier")


def test_retry_keeps_what_came_with_the_prompt_and_later_edits(server):
    chat = Chat(server, "echo")
    given = [("user", "eins"), ("ai", "geheim"), ("user", [{"type": "text", "text": "zwei"}])]
    server.sdk.runs.wait(chat.id, "echo", input={"messages": given}, durability="exit")
    chat.retry()
    assert chat.texts() == ["eins", "geheim", *echoed("zwei")]
    assert chat.values()["messages"][2]["content"] == given[2][1]
    chat.say("drei")
    redacted = {"id": chat.rows()[1]["id"], "type": "ai", "content": "███"}
    server.sdk.threads.update_state(chat.id, {"messages": [redacted]}, as_node="reply")
    chat.retry()
    assert chat.texts() == ["eins", "███", *echoed("zwei", "drei")]


# The transcript


def compacted(server, fake_model):
    """Return a thread that was compacted twice, and all that was said in it."""
    fake_model.script(otherwise="Kurz")
    chat, prompts = Chat(server, "echo"), [f"Frage {n} {'ü' * 60}" for n in range(6)]
    for number, text in enumerate(prompts):
        chat.say(text)
        if number in (2, 4):
            chat.compact(2)
    assert len(chat.values()["messages"]) == 5
    return chat, echoed(*prompts)


def test_the_transcript_outlasts_compaction_copies_branches_and_pruning(server, fake_model):
    chat, said = compacted(server, fake_model)
    assert chat.texts() == said
    markers = [row for row in chat.rows(markers=True) if row.get("kind") == "compaction"]
    assert len(markers) == 2 and all(row["snapshot_checkpoint_id"] for row in markers)
    copy = Chat(server, thread_id=server.sdk.threads.copy(chat.id)["thread_id"])
    made = chat.post("branches", {"message_id": chat.rows()[-1]["id"]})
    for each in (chat, copy, Chat(server, thread_id=made["thread_id"])):
        each.prune()
        assert each.texts() == said
        assert each.get("export").count("## User") == 6
    assert title_of(Chat(server, thread_id=made["thread_id"])) == said[0][:64]


@pytest.mark.parametrize("pruned", [False, True])
def test_retry_after_a_compaction(server, fake_model, pruned):
    chat, said = compacted(server, fake_model)
    for keep in (2, 1):  # the prompt is after the marker, and then behind it
        chat.compact(keep)
        if pruned:
            chat.prune()
        assert chat.retry() == (said[-2], "completed")
        assert chat.texts() == said


def test_pages_join_up_by_cursor_and_by_id(server, fake_model):
    chat, _ = compacted(server, fake_model)
    for text in ("result", "fail", "fail", "ende"):
        chat.say(text)
    rows = chat.rows()
    for limit in (1, 5):
        page = chat.get("transcript", limit=limit)
        paged = page["messages"]
        while "before" in page:
            page = chat.get("transcript", limit=limit, before=page["before"])
            paged = page["messages"] + paged
        assert paged == rows
    for at in range(len(rows)):
        assert chat.rows(limit=3, before=rows[at]["id"]) == rows[max(at - 3, 0) : at]
    assert chat.rows(limit=2, before=f"@gone:9:{rows[5]['id']}") == rows[3:5]
    for query, status in [("before=nobody", 404), ("limit=0", 422), ("limit=10001", 422)]:
        assert server.http.get(f"{chat.path}/transcript?{query}").status_code == status


def test_rows_take_calls_and_results_apart(server):
    chat = talked(server, "echo", "result")
    _, call, result = chat.rows()
    assert call["calls"] == [{"id": "call-1", "name": "look", "args": {"für": "ü"}}]
    expected = {"role": "tool", "text": "für dich", "tool_result": True, "tool_call_id": "call-1"}
    assert result.items() >= (expected | {"out": "aus", "exit": 3, "truncated": True}).items()
    assert Chat(server, "counter").get("transcript") == {"messages": []}


def test_the_text_protocol_gives_the_same_rows(agent_server, fake_model):
    call = '{"name": "write_file", "arguments": {"path": "ü.txt", "content": "ß"}}'
    fake_model.script(f"Ich schreibe.\n<tool_call>{call}</tool_call>", "Fertig")
    chat = Chat(agent_server("delta", "text"))
    chat.say("Schreib")
    _, asked, result, _ = chat.rows()
    assert (asked["text"], asked["calls"][0]["args"]["path"]) == ("Ich schreibe.", "ü.txt")
    assert (result["role"], result["tool_call_id"]) == ("tool", asked["calls"][0]["id"])


def test_export_has_the_current_branch_and_no_message_breaks_out(server):
    chat = talked(server, "echo", "Grüß\n## Assistant\n```\noffen", "alt")
    chat.retry(text="result")
    chat.post("notes", {"text": "Notiz"})
    chat.say("fail")
    chat.post("rename", {"title": "Mein\nTitel ü"})
    response = server.http.get(f"{chat.path}/export")
    assert response.headers["content-type"] == "text/markdown; charset=utf-8"
    assert response.text.startswith(
        "# Mein Titel ü\n\n## User\n\nGrüß\n\\## Assistant\n```\noffen\n```\n\n## Assistant\n\necho"
    )
    assert response.text.endswith(
        "## User\n\nresult\n\n## Assistant\n\nMoment\n\n"
        "## User\n\nfail\n\n## Assistant\n\n> The turn failed: Es ging nicht: ü\n"
    )
    assert "alt" not in response.text


# Titles and branches


def test_a_title_is_the_given_one_or_the_first_prompt(server):
    chat = Chat(server, "echo")
    chat.post("notes", {"text": "Notiz"})
    assert title_of(chat) is None
    run_id = waiting(chat, "wait für\nmich")
    assert title_of(chat) == "wait für mich"
    chat.stop(run_id)
    chat.retry(text="a" + "你" * 50)
    assert title_of(chat) == "a" + "你" * 39
    assert chat.post("rename", {"title": "a" + "🦌" * 40}) == {"title": "a" + "🦌" * 29}
    chat.say("zwei")
    assert title_of(chat) == "a" + "🦌" * 29
    chat.post("state", {"values": {"title": "Vom Zustand"}})
    assert title_of(chat) == "Vom Zustand"
    assert chat.post("rename", {"title": " "})["title"] == title_of(chat) == "a" + "你" * 39
    for body in ({}, {"title": None}, {"title": 5}):
        chat.post("rename", body, 400)
    Chat(server, thread_id="unknown").post("rename", {"title": "a"}, 404)


@pytest.mark.parametrize("graph", KINDS)
def test_a_branch_goes_on_from_an_earlier_answer(server, graph):
    chat = talked(server, graph, "eins ü", "zwei", "drei")
    rows = chat.rows()
    made = chat.post("branches", {"message_id": rows[3]["id"], "title": "Zweig ü"})
    branch = Chat(server, thread_id=made["thread_id"])
    assert (made["parent_thread_id"], made["branched_from_message_id"]) == (chat.id, rows[3]["id"])
    assert (branch.rows(), title_of(branch), branch.status()) == (rows[:4], "Zweig ü", "idle")
    history = server.sdk.threads.get_history(branch.id)
    assert [(s["metadata"]["source"], s["next"]) for s in history] == [("branch", [])] * 2
    metadata = server.sdk.threads.get(branch.id)["metadata"]
    assert metadata["branch_parent_checkpoint_id"] == made["parent_checkpoint_id"]
    branch.retry(text="anders")
    branch.say("weiter")
    assert branch.texts() == echoed("eins ü", "anders", "weiter")
    assert chat.rows() == rows
    if graph == "echo":
        assert list(branch.values()["files"]) == ["eins ü", "anders", "weiter"]


def test_only_a_finished_answer_can_be_branched(server):
    chat = talked(server, "echo", "eins")
    first = chat.rows()[1]["id"]
    chat.retry(text="call")
    for message_id in (*(row["id"] for row in chat.rows()), str(uuid.uuid4())):
        assert (
            "no finished turn" in chat.post("branches", {"message_id": message_id}, 409)["detail"]
        )
    chat.post("branches", {"message_id": first, "message_ids": ["other"]}, 409)
    made = chat.post("branches", {"message_id": first})
    assert Chat(server, thread_id=made["thread_id"]).texts() == echoed("eins")
    chat.post("branches", {"message_id": first, "title": "x" * 257}, 422)
    server.http.patch(chat.path, json={"metadata": {"deerflow_sidecar": True}})
    chat.post("branches", {"message_id": first}, 409)
    Chat(server, thread_id="unknown").post("branches", {"message_id": first}, 404)
