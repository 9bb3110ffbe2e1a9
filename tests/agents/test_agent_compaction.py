"""Compaction, on servers whose model has 4,000 tokens of context."""

import re
import threading

import pytest
from support.agent_talk import Chat, error_of, server_fixture, shown
from support.command_helpers import command
from support.fake_model import OVERFLOW, Fail, Say
from support.servers import PROJECTS, eventually

server = server_fixture()

SUMMARY = "Zusammenfassung: 你好"
IS_SUMMARY = "You summarize a conversation"


def scripts(model, *steps, otherwise="Gut.", summary=SUMMARY):
    """Return the script of the replies, and that of the summaries."""
    replies = model.script(*steps, otherwise=otherwise)
    return replies, model.script(otherwise=summary, when=IS_SUMMARY)


def history(turns, size=10):
    """Each turn has a call, and words that occur nowhere else."""
    messages = []
    for n in range(turns):
        call = {"id": f"c{n}", "name": "read_file", "args": {"path": f"wörd{n}b"}}
        messages += [
            ("user", f"wörd{n}a " + "ü" * size),
            {"type": "ai", "content": "", "tool_calls": [call]},
            {"type": "tool", "tool_call_id": f"c{n}", "content": f"wörd{n}c"},
            ("ai", f"wörd{n}d"),
        ]
    return messages


def words(*texts):
    return set(re.findall(r"wörd\d+\w", str(texts)))


def seeded(server, messages, graph="lead_agent"):
    thread = server.sdk.threads.create(graph_id=graph)["thread_id"]
    node = "model" if graph == "lead_agent" else "reply"
    server.sdk.threads.update_state(thread, {"messages": messages}, as_node=node)
    return Chat(server, graph, thread)


def checkpoints(chat):
    return [s["checkpoint_id"] for s in chat.server.sdk.threads.get_history(chat.id, limit=1000)]


@pytest.mark.parametrize("durability", ["async", "exit"])
def test_near_the_limit_every_older_message_is_summarised(server, fake_model, durability):
    chat = seeded(server, history(40, size=300))
    before = chat.values()["messages"]
    replies, summaries = scripts(fake_model)
    parts = chat.say("Weiter", ["messages-tuple", "messages", "events"], durability=durability)
    assert shown(parts) == ["Gut."]
    assert not any("Zusammen" in str(p.data) for p in parts if "chat_model_stream" in str(p.data))
    assert not any("Zusammen" in str(p.data) for p in parts if p.event.startswith("messages"))

    marker, *kept, prompt, answer = chat.values()["messages"]
    assert marker["content"].endswith(SUMMARY) and chat.values()["summary_text"] == SUMMARY
    assert kept == before[-len(kept) :] and kept[0]["type"] == "human"
    assert (prompt["content"], answer["content"]) == ("Weiter", "Gut.")
    asked = [request.text for request in summaries.requests]
    assert words(asked) == words(before[: -len(kept)])
    assert len(asked) > 2 and max(map(len, asked)) < 16_000
    assert all(SUMMARY in text for text in asked[1:])
    [request] = replies.requests
    assert SUMMARY in request.text and words(request.text) == words(kept)

    [event] = [event["data"] for event in chat.events("compaction")]
    assert (event["trigger"], event["removed_message_count"]) == ("limit", 160 - len(kept))
    assert chat.values(event["snapshot_checkpoint_id"])["messages"] == [*before, prompt]


def test_the_providers_count_triggers_once_and_is_then_stale(server, fake_model):
    chat = seeded(server, history(10))
    _, summaries = scripts(fake_model, Say("Voll.", prompt_tokens=3500), Fail(401))
    chat.say("eins")
    assert not summaries.requests
    assert error_of(chat.say("zwei"))["error"] == "model_error"
    assert SUMMARY in chat.texts()[0] and "Voll." in chat.texts()  # though the reply failed
    chat.say("drei")
    assert len(summaries.requests) == len(chat.events("compaction")) == 1


@pytest.mark.parametrize(
    "refusal",
    [
        OVERFLOW,
        Fail(400, "request (5000 tokens) exceeds the available context size (2048 tokens)"),
        Fail(400, "This model's maximum context length is 2048 tokens."),
        Say("Halb fertig", then={"message": "Context size has been exceeded.", "code": 500}),
    ],
)
def test_an_overflow_error_compacts_and_asks_again(server, fake_model, refusal):
    chat = seeded(server, history(8))
    replies, _ = scripts(fake_model, refusal)
    assert shown(chat.say("Weiter")) == ["Gut."]
    first, second = (words(request.text) for request in replies.requests)
    assert second < first and not chat.events("model.retry")
    assert [event["data"]["trigger"] for event in chat.events("compaction")] == ["overflow"]


def test_pieces_shrink_until_the_provider_takes_them(server, fake_model):
    messages, taken = history(10, size=200), []

    def small_model(request):
        return OVERFLOW if len(request.text) > 1500 else taken.append(request.text) or SUMMARY

    chat = seeded(server, messages)
    scripts(fake_model, summary=small_model)
    assert chat.compact().json()["compacted"]
    assert words(taken) == words(messages[:-4]) and str(taken).count("ü") == 9 * 200


def test_if_it_still_does_not_fit_the_turn_fails_even_after_text(agent_server, fake_model):
    chat = seeded(agent_server(), history(8))
    said = Say("Ich sehe nach.", calls=[("list_files", {})])
    replies, _ = scripts(fake_model, said, otherwise=OVERFLOW)
    parts = chat.say("Weiter")
    error = error_of(parts)
    assert shown(parts)[0] == "Ich sehe nach." and len(replies.requests) == 4
    assert [m["role"] for m in replies.requests[-1].messages[1:]] == ["user", "assistant", "tool"]
    assert error["error"] == "compression_exhausted" and chat.status() == "error"
    assert error["message"].startswith("Context compression exhausted")
    *_, compaction, ending = chat.events("compaction", "turn.ended")
    named = {error["snapshot_checkpoint_id"], ending["data"]["error"]["snapshot_checkpoint_id"]}
    assert named == {compaction["data"]["snapshot_checkpoint_id"]}
    scripts(fake_model)
    assert shown(chat.say("Und jetzt?")) == ["Gut."]


@pytest.mark.parametrize(("summary", "requests"), [(Fail(503), 3), (" ", 1), (OVERFLOW, 1)])
def test_without_a_summary_the_turn_fails_and_nothing_is_lost(
    server, fake_model, summary, requests
):
    chat = seeded(server, history(4))
    before = chat.texts()
    _, summaries = scripts(fake_model, OVERFLOW, summary=summary)
    error = error_of(chat.say("Weiter"))
    assert error["error"] == "compression_exhausted" and len(summaries.requests) == requests
    assert chat.texts() == chat.texts(error["snapshot_checkpoint_id"]) == [*before, "Weiter"]
    assert not chat.events("compaction")


def test_a_prompt_past_the_context_fails_at_once_and_spoils_nothing(server, fake_model):
    chat = Chat(server)
    replies, summaries = scripts(fake_model)
    assert error_of(chat.say("界" * 9000))["error"] == "compression_exhausted"
    assert not replies.requests and not summaries.requests
    assert shown(chat.say("Kürzer")) == ["Gut."]
    assert sum(request.text.count("界") for request in summaries.requests) == 9000


@pytest.mark.parametrize("graph", ["lead_agent", "echo"])
def test_the_route_compacts_any_graph_with_messages(server, fake_model, graph):
    chat = seeded(server, [("system", "Sei höflich."), *history(3)], graph)
    before, snapshot = chat.values()["messages"], checkpoints(chat)[0]
    _, summaries = scripts(fake_model)
    answer = chat.compact().json()
    assert answer.pop("total_tokens") > 0 and answer == {
        "thread_id": chat.id,
        "compacted": True,
        "reason": None,
        "removed_message_count": 8,
        "preserved_message_count": 5,
        "summary_updated": True,
        "checkpoint_id": checkpoints(chat)[0],
        "snapshot_checkpoint_id": snapshot,
    }
    system, marker, *kept = chat.values()["messages"]
    assert [system, *kept] == [before[0], *before[-4:]] and SUMMARY in marker["content"]
    assert words(summaries.requests[0].text) == words(before[:-4])
    [event] = chat.events("compaction")
    assert event["data"]["snapshot_checkpoint_id"] == snapshot
    assert chat.compact().json()["reason"] == "not_enough_messages"
    assert error_of(chat.say("Weiter")) is None and len(chat.texts()) == 8


def test_a_graph_that_keeps_dicts_gets_a_dict_and_its_snapshot_stays(server, fake_model):
    talk = [{"role": role, "content": f"{role} ö"} for role in ("user", "assistant") * 2]
    chat = seeded(server, talk, "dicts")
    scripts(fake_model)
    snapshot = chat.compact().json()["snapshot_checkpoint_id"]
    assert error_of(chat.say({"messages": talk[:1]})) is None
    assert chat.texts()[1:] == ["user ö", "assistant ö", "user ö", "echo user"]
    server.sdk.threads.prune([chat.id], strategy="keep_latest")
    assert_pruned_but_for(chat, {snapshot: {"messages": talk}})


def test_the_route_keeps_what_is_asked_and_pairs_together(server, fake_model):
    scripts(fake_model)
    for kind, value, kept in [
        ("messages", 1, 1),
        ("messages", 2, 3),
        ("tokens", 100, 8),
        ("fraction", 0.025, 8),
        ("messages", 99, 20),
    ]:
        answer = seeded(server, history(5)).compact(keep={"type": kind, "value": value}).json()
        assert (answer["preserved_message_count"], answer["compacted"]) == (kept, kept < 20)
    assert seeded(server, history(5)).compact(force=False).json()["reason"] == "below_threshold"
    assert seeded(server, history(5, 1500)).compact(force=False).json()["compacted"]


def test_the_route_says_why_it_cannot(server, fake_model):
    def refusal(chat, **body):
        response = chat.compact(**body)
        return f"{response.status_code} {response.json()['detail']}"

    scripts(fake_model, Say("Moment bitte", gate=(gate := threading.Event())), summary=Fail(401))
    chat, counter, paused = (
        seeded(server, history(3)),
        Chat(server, "counter"),
        Chat(server, "echo"),
    )
    counter.say({"count": 0})
    paused.say("ask")
    assert refusal(Chat(server, thread_id="nowhere")).startswith("404")
    assert Chat(server).compact().json()["reason"] == "not_enough_messages"
    assert re.match("400 .* has no `messages`", refusal(counter))
    assert re.match("409 .* is paused", refusal(paused))
    assert refusal(chat, model_name="other").startswith("400 model_name")
    assert refusal(chat, agent_name="other").startswith("400 agent_name")
    assert refusal(chat, keep={"type": "fraction", "value": 2}).startswith("422 keep")
    before = checkpoints(chat)
    assert refusal(chat).startswith("500 Context compression exhausted")
    assert checkpoints(chat) == before
    run = server.sdk.runs.create(chat.id, "lead_agent", input={"messages": "Los"})
    assert re.match("409 .* is busy", refusal(chat))
    gate.set()
    server.sdk.runs.join(chat.id, run["run_id"])


def twice_compacted(server, model):
    """Return a thread, and what each of its snapshots holds."""
    chat = seeded(server, history(3))
    scripts(model, OVERFLOW)
    for text in "eins", "zwei":
        chat.say(text)
    chat.compact()
    chat.say("drei")
    ids = [event["data"]["snapshot_checkpoint_id"] for event in chat.events("compaction")]
    assert len(ids) == 2
    return chat, {id: chat.values(id) for id in ids}


def assert_pruned_but_for(chat, snapshots):
    eventually(lambda: checkpoints(chat)[1:] == sorted(snapshots, reverse=True))
    assert {id: chat.values(id) for id in snapshots} == snapshots


def test_every_kind_of_pruning_spares_the_snapshots(server, fake_model, tmp_path):
    chat, snapshots = twice_compacted(server, fake_model)
    threads = server.sdk.threads
    by_command, converted = (
        Chat(server, thread_id=threads.copy(chat.id)["thread_id"]) for _ in "ab"
    )
    assert server.http.post(f"{converted.path}/convert", json={"to": "full"}).is_success
    threads.prune([chat.id, converted.id], strategy="keep_latest")
    arguments = "prune", by_command.id, "--keep-last", 1
    command(tmp_path, server.database, *arguments, project=PROJECTS / "agent")
    for pruned in chat, by_command, converted:
        assert_pruned_but_for(pruned, snapshots)
    server.http.post(f"{chat.path}/state", json={"values": {"messages": []}})
    threads.prune([chat.id], strategy="keep_latest")
    assert_pruned_but_for(chat, {})  # no marker is left to need them


def test_snapshots_outlast_an_export_an_import_and_expiry(
    agent_server, fake_model, serve, tmp_path
):
    source = agent_server("delta", "text")
    chat, snapshots = twice_compacted(source, fake_model)
    stock, project = f"sqlite:///{tmp_path / 'stock.db'}", PROJECTS / "agent"
    delta = "--config", tmp_path / "delta.yaml"
    delta[1].write_text("database: {checkpoint_channel_mode: delta}")
    command(tmp_path, source.database, "export", "--to", stock, chat.id, *delta, project=project)
    target = serve("agent", mode="delta", env={"DEERFLOW_SERVER_SWEEP_SECONDS": "0.05"})
    command(tmp_path, target.database, "import", "--from", stock, *delta, project=project)
    target.sdk.threads.update(chat.id, metadata={}, ttl={"ttl": 0.001, "strategy": "keep_latest"})
    assert_pruned_but_for(Chat(target, thread_id=chat.id), snapshots)


def test_a_transcript_reads_through_snapshots_when_the_graph_is_gone(serve, fake_model):
    server = serve("agent", mode="delta", env=fake_model.environment())
    chat, snapshots = twice_compacted(server, fake_model)
    rows = server.http.get(f"{chat.path}/transcript").json()["messages"]
    assert words(rows) == words(history(3))
    server.restart(project="core")
    assert server.http.get(f"{chat.path}/transcript").json()["messages"] == rows
    assert {id: chat.texts(id) for id in snapshots} == {
        id: [message["content"] for message in values["messages"]]
        for id, values in snapshots.items()
    }


def test_a_stop_during_the_summary_keeps_none_of_it(server, fake_model):
    chat = seeded(server, history(4))
    before = chat.texts()
    _, summaries = scripts(fake_model, OVERFLOW, summary=Say(SUMMARY, then="stall"))
    run = server.sdk.runs.create(chat.id, "lead_agent", input={"messages": "Los"})
    eventually(lambda: summaries.requests)
    server.sdk.runs.cancel(chat.id, run["run_id"], wait=True)
    assert chat.texts() == [*before, "Los"] and not chat.events("compaction")
    scripts(fake_model)
    assert chat.compact().json()["compacted"]
