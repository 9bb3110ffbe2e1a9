"""Replies as providers really give them, and what the lead agent makes of each."""

import asyncio
import itertools
import json
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from support.agent_talk import Chat, error_of, notices
from support.fake_model import API_KEY, Fail, Say, Stream
from support.provider_replies import (
    CALL,
    anthropic,
    anthropic_error,
    chunk,
    gemini,
    gemini_error,
    gemini_limit,
    openai,
    openai_call,
    openai_chunks,
    refusing,
    then,
)
from support.servers import Server, eventually

from deerflow.agents.middleware import (
    CompactionMiddleware,
    MalformedCallMiddleware,
    RetryMiddleware,
)
from deerflow.agents.models import chat_model, context_tokens_of
from deerflow.config.model import ModelConfig, RetryConfig
from deerflow.errors import ImpossibleRequestError, TurnError

#: `text` is an OpenAI-compatible API with `tool_protocol: text`. The last two are by package.
SAYS = {"openai": openai, "text": openai, "anthropic": anthropic, "gemini": gemini}
PACKAGES = {
    "anthropic": ("anthropic:claude-sonnet-4-5", "delta"),
    "gemini": ("google_genai:gemini-3-flash-preview", "full"),
}
IS_SUMMARY = "You summarize a conversation"
HALF = "Halb fertig"


@pytest.fixture(scope="module")
def server_of(agent_server, fake_model, tmp_path_factory):
    servers = {}
    with ExitStack() as stack:

        def get(api):
            if api not in PACKAGES:
                return agent_server("delta", "text") if api == "text" else agent_server()
            if api not in servers:
                name, mode = PACKAGES[api]
                env = fake_model.environment(name=name, base_url=fake_model.root)
                env["DEERFLOW_MODEL_CONTEXT_TOKENS"] = "4000"
                server = Server("agent", tmp_path_factory.mktemp(api), mode=mode, env=env)
                servers[api] = stack.enter_context(server)
            return servers[api]

        yield get


def long_talk(last="Weiter"):
    """It has about 1,000 tokens."""
    turns = [(role, f"{role}{n} " + "ü" * 120) for n in range(8) for role in ("user", "ai")]
    return {"messages": [*turns, ("user", last)]}


def text_of(message):
    content = message["content"]
    return content if isinstance(content, str) else "".join(b.get("text", "") for b in content)


def shown(parts):
    """Return the replies that a client of `messages-tuple` is left with."""
    page = {}
    for message in (part.data[0] for part in parts if part.event == "messages"):
        if message["type"] == "remove":
            del page[message["id"]]
        elif message["type"] != "tool":
            page[message["id"]] = page.get(message["id"], "") + text_of(message)
    return list(page.values())


@dataclass
class Turn:
    """A long conversation, in which the provider gives one reply and then behaves."""

    chat: Chat
    parts: list
    requests: list
    summaries: list

    def __post_init__(self):
        self.values, self.error = self.chat.values(), error_of(self.parts)
        self.last = self.values["messages"][-1]

    def assert_answered(self, requests):
        assert (self.error, text_of(self.last), len(self.requests)) == (None, "Gut.", requests)
        assert shown(self.parts)[-1] == "Gut." and not self.values.get("files")


def retried(code, delay_ms=None):
    def check(turn):
        turn.assert_answered(2)
        [notice] = notices(turn.parts, "model.retry")
        assert notice["failure"]["code"] == code and delay_ms in (None, notice["delay_ms"])
        assert shown(turn.parts) == ["Gut."] and not turn.summaries

    return check


def fails(code, words):
    def check(turn):
        assert (turn.error["error"], turn.error["failure"]["code"]) == ("model_error", code)
        assert words in turn.error["message"] and "{" not in turn.error["message"]
        assert len(turn.requests) == 1 and not turn.summaries and shown(turn.parts) == []
        assert turn.last["content"] == "Weiter" and not turn.values.get("files")

    return check


def compacted(turn):
    turn.assert_answered(2)
    [event] = notices(turn.parts, "compaction")
    assert event["trigger"] == "overflow" and not notices(turn.parts, "model.retry")
    assert "user0" in turn.requests[0].text and "user0" not in turn.requests[1].text
    assert shown(turn.parts) == ["Gut."] and turn.values["summary_text"] == "Kurz."
    assert "user0" in str(turn.chat.values(event["snapshot_checkpoint_id"]))


def overflows(turn):
    """The words are known, so the compaction is not on trial, and has a step of its own."""
    compacted(turn)
    before_reply = turn.chat.server.sdk.threads.get_history(turn.chat.id, limit=2)[1]
    assert before_reply["values"]["summary_text"] == "Kurz."


def kept_as_cut_off(turn):
    assert turn.error["error"] == "no_final_answer" and "limit of tokens" in turn.error["message"]
    assert shown(turn.parts) == [HALF] == [text_of(turn.last)] and len(turn.requests) == 1
    rows = turn.chat.server.http.get(f"{turn.chat.path}/transcript").json()["messages"]
    assert [row["cut_off"] for row in rows].count(True) == 1


def call_does_not_run(turn):
    turn.assert_answered(2)
    assert "reached its limit" in json.dumps(turn.requests[1].messages[-1])


def counted(read, written, cached=0, reasoning=0):
    def check(turn):
        turn.assert_answered(1)
        usage = turn.last["usage_metadata"]
        totals = [usage[f"{kind}_tokens"] for kind in ("input", "output", "total")]
        assert totals == [read, written, read + written]
        assert usage.get("input_token_details", {}).get("cache_read", 0) == cached
        assert usage.get("output_token_details", {}).get("reasoning", 0) == reasoning
        assert turn.last["response_metadata"]["finish_reason"] in ("stop", "STOP", "end_turn")
        spent = turn.chat.server.http.get(f"/threads/{turn.chat.id}?include=usage").json()["usage"]
        kinds = "input", "output", "cached", "reasoning"
        assert [spent[f"{kind}_tokens"] for kind in kinds] == [read, written, cached, reasoning]

    return check


def usage(read, written, total=None, **more):
    total = total or read + written
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": total, **more}


def with_usage(counts, reason="stop", text="Gut."):
    return openai_chunks(chunk(role="assistant", content=text), chunk(reason, counts))


def after_half(event):
    return openai_chunks(chunk(role="assistant", content=HALF), event)


def xai(words):
    return {"code": "Client specified an invalid argument", "error": words}


#: For an OpenAI-compatible API, with each tool protocol.
COMPATIBLE = {
    "gemini-list": (refusing([gemini_error(404, "Kein Modell")]), fails("REFUSED", "Kein Modell")),
    "gemini-list-in-stream": (after_half([gemini_error(403, "Nö")]), fails("REFUSED", "Nö")),
    "gemini-list-key": (refusing([gemini_error(401, API_KEY)]), fails("REFUSED", "[api_key]")),
    "xai-string": (Fail(403, body=xai("Kein Zugang")), fails("REFUSED", "Kein Zugang")),
    "xai-string-in-stream": (after_half(xai("Insufficient credits")), fails("QUOTA", "credits")),
    "openrouter-raw": (
        Fail(
            403, body={"error": {"message": "Provider returned error", "metadata": {"raw": "Nö"}}}
        ),
        fails("REFUSED", "Nö"),
    ),
    "gemini-usage-on-every-chunk": (
        openai_chunks(
            *(chunk(None, usage(3000, n), content=letter) for n, letter in enumerate("Gut")),
            chunk(
                "stop",
                usage(3000, 4, 3054, prompt_tokens_details={"cached_tokens": 9}),
                content=".",
            ),
        ),
        counted(3000, 54, cached=9, reasoning=50),
    ),
    "openai-usage": (
        with_usage(usage(90, 30, completion_tokens_details={"reasoning_tokens": 20})),
        counted(90, 30, reasoning=20),
    ),
    "xai-usage": (
        with_usage(usage(90, 10, 120, completion_tokens_details={"reasoning_tokens": 20})),
        counted(90, 30, reasoning=20),
    ),
    "deepseek-usage": (with_usage(usage(90, 3, prompt_cache_hit_tokens=64)), counted(90, 3, 64)),
    "openrouter-finishes-twice": (
        openai_chunks(chunk("stop", content="Gut."), chunk("stop", usage(90, 3))),
        counted(90, 3),
    ),
    "vllm-overflow": (
        Fail(
            400,
            body={
                "object": "error",
                "code": 400,
                "message": "The prompt is longer than the maximum model length of 900.",
            },
        ),
        overflows,
    ),
    "together-overflow": (
        Fail(422, "`inputs` tokens + `max_new_tokens` must be <= 900"),
        overflows,
    ),
    "together-overflow-2": (
        Fail(400, "The input is longer than the model's context length"),
        overflows,
    ),
    "xai-overflow": (Fail(400, body=xai("This model's maximum prompt length is 900")), overflows),
    "xai-overflow-in-stream": (after_half(xai("The maximum prompt length is 900")), overflows),
    "bedrock-overflow": (
        Fail(400, body={"message": "Input is too long for requested model."}),
        overflows,
    ),
    "kimi-overflow": (Fail(400, "Your request exceeded model token limit: 900"), overflows),
    "dashscope-overflow": (Fail(400, "Range of input length should be [1, 900]"), overflows),
    "groq-overflow": (Fail(400, "Please reduce the length of the messages."), overflows),
    "groq-too-large": (Fail(413, "Request too large for model", "rate_limit_exceeded"), overflows),
    "gemini-overflow": (
        refusing([gemini_error(400, "The input token count exceeds 900")]),
        overflows,
    ),
    "openai-too-large": (
        Fail(429, "Request too large on tokens per min", "rate_limit_exceeded"),
        overflows,
    ),
    "unknown-overflow": (Fail(400, "Zu viel des Guten"), compacted),
    "bedrock-throttling": (Fail(429, "Too many tokens, please wait"), retried("RATE_LIMIT")),
    "gemini-minute": (refusing([gemini_limit("Minute")]), retried("RATE_LIMIT", 50)),
    "gemini-minute-in-stream": (after_half(gemini_limit("Minute")), retried("RATE_LIMIT", 50)),
    "gemini-day": (refusing([gemini_limit("Day")]), fails("QUOTA", "See your plan")),
    "error": (openai(HALF, "error", call=True), retried("SERVER")),
    "deepseek-resources": (openai(HALF, "insufficient_system_resource"), retried("SERVER")),
    "content-filter": (
        openai(HALF, "content_filter", call=True),
        fails("FILTERED", "content_filter"),
    ),
    "refusal": (
        openai_chunks(chunk(role="assistant", refusal="Lieber "), chunk("stop", refusal="nicht.")),
        fails("FILTERED", "Lieber nicht."),
    ),
    "length": (openai(HALF, "length"), kept_as_cut_off),
    "length-of-the-context": (with_usage(usage(3000, 1000), "length", HALF), compacted),
}
#: The words for an overflow are the same to either protocol, so one of them will do.
ALSO_AS_TEXT = [name for name in COMPATIBLE if "overflow" not in name or "unknown" in name]
REPLIES = {
    **{("openai", name): row for name, row in COMPATIBLE.items()},
    **{("text", name): COMPATIBLE[name] for name in ALSO_AS_TEXT},
    ("openai", "length-in-call"): (openai(HALF, "length", call=True), call_does_not_run),
    ("text", "length-in-call"): (
        openai('<tool_call>{"name": "write_file", "arguments": {"pa', "length"),
        call_does_not_run,
    ),
    ("anthropic", "key"): (
        Fail(401, body=anthropic_error("authentication_error", f"Not {API_KEY}")),
        fails("REFUSED", "Not [api_key]"),
    ),
    ("anthropic", "usage"): (
        anthropic(
            "Gut.", usage={"input_tokens": 26, "cache_read_input_tokens": 64, "output_tokens": 3}
        ),
        counted(90, 3, cached=64),
    ),
    ("anthropic", "overflow"): (
        Fail(400, body=anthropic_error("invalid_request_error", "prompt is too long: 5 > 4")),
        overflows,
    ),
    ("anthropic", "overflow-with-reply"): (
        Fail(
            400,
            body=anthropic_error(
                "invalid_request_error",
                "input length and `max_tokens` exceed context limit: 3 + 2 > 4",
            ),
        ),
        overflows,
    ),
    ("anthropic", "context-ends-reply"): (
        anthropic(HALF, "model_context_window_exceeded"),
        overflows,
    ),
    ("anthropic", "overloaded-in-stream"): (
        then(anthropic(HALF, None), anthropic_error("overloaded_error", "Voll")),
        retried("SERVER"),
    ),
    ("anthropic", "no-finish"): (anthropic(HALF, None, call=True), retried("TRANSPORT")),
    ("anthropic", "max-tokens"): (anthropic(HALF, "max_tokens"), kept_as_cut_off),
    ("anthropic", "max-tokens-in-call"): (
        anthropic(HALF, "max_tokens", call='{"path": "a", "content": "die er'),
        call_does_not_run,
    ),
    ("anthropic", "refusal"): (
        anthropic(HALF, "refusal", True, stop_details={"type": "refusal", "explanation": "Nö"}),
        fails("FILTERED", "`refusal`. Nö"),
    ),
    ("gemini", "key"): (
        refusing(gemini_error(403, f"Not {API_KEY}")),
        fails("REFUSED", "Not [api_key]"),
    ),
    ("gemini", "list"): (
        refusing([gemini_error(404, "Kein Modell")]),
        fails("REFUSED", "Kein Modell"),
    ),
    ("gemini", "usage-on-every-chunk"): (
        gemini(
            "Gut.",
            usage={
                "promptTokenCount": 3000,
                "cachedContentTokenCount": 9,
                "candidatesTokenCount": 4,
                "thoughtsTokenCount": 50,
                "totalTokenCount": 3054,
            },
        ),
        counted(3000, 54, cached=9, reasoning=50),
    ),
    ("gemini", "overflow"): (
        refusing(gemini_error(400, "The input exceeds the maximum number of tokens allowed")),
        overflows,
    ),
    ("gemini", "unknown-overflow"): (refusing(gemini_error(400, "Zu viel des Guten")), compacted),
    ("gemini", "minute"): (refusing(gemini_limit("Minute")), retried("RATE_LIMIT", 50)),
    ("gemini", "day"): (refusing(gemini_limit("Day")), fails("QUOTA", "See your plan")),
    ("gemini", "overloaded-in-stream"): (
        then(gemini(HALF, None), gemini_error(503, "Voll")),
        retried("SERVER"),
    ),
    ("gemini", "hangs-up"): (Fail(then="cut"), retried("TRANSPORT")),
    ("gemini", "no-finish"): (gemini(HALF, None, call=True), retried("TRANSPORT")),
    ("gemini", "malformed-call"): (gemini(HALF, "MALFORMED_FUNCTION_CALL"), retried("SERVER")),
    ("gemini", "max-tokens"): (gemini(HALF, "MAX_TOKENS"), kept_as_cut_off),
    ("gemini", "max-tokens-in-call"): (gemini(HALF, "MAX_TOKENS", call=True), call_does_not_run),
    ("gemini", "safety"): (gemini(HALF, "SAFETY"), fails("FILTERED", "`SAFETY`")),
    ("gemini", "blocked-prompt"): (
        Stream([{"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}}]),
        fails("FILTERED", "`PROHIBITED_CONTENT`"),
    ),
}


@pytest.mark.parametrize("row", REPLIES, ids="-".join)
def test_a_providers_reply(server_of, fake_model, row):
    (api, _), (reply, check) = row, REPLIES[row]
    script = fake_model.script(reply, otherwise=SAYS[api]("Gut."))
    summaries = fake_model.script(otherwise=SAYS[api]("Kurz."), when=IS_SUMMARY)
    chat = Chat(server_of(api))
    check(Turn(chat, chat.say(long_talk()), script.requests, summaries.requests))


@pytest.mark.parametrize(
    ("row", "is_mended"),
    [
        (("openai", "xai-overflow"), True),
        (("openai", "unknown-overflow"), True),
        (("openai", "openai-too-large"), True),
        (("openai", "gemini-minute"), True),
        (("text", "deepseek-resources"), True),
        (("text", "length"), True),
        (("anthropic", "max-tokens"), True),
        (("gemini", "overflow"), True),
        (("openai", "content-filter"), False),
        (("anthropic", "refusal"), False),
    ],
    ids=str,
)
def test_the_same_reply_to_compactions_own_request(server_of, fake_model, row, is_mended):
    says, chat = SAYS[row[0]], Chat(server_of(row[0]))
    fake_model.script(otherwise=says("Gut."))
    chat.say(long_talk())
    summaries = fake_model.script(REPLIES[row][0], otherwise=says("Kurz."), when=IS_SUMMARY)
    assert chat.compact().status_code == (200 if is_mended else 500)
    assert chat.values().get("summary_text") == ("Kurz." if is_mended else None)
    assert HALF not in str([request.text for request in summaries.requests])
    assert is_mended == ("user0" in str([request.text for request in summaries.requests[1:]]))


def test_a_summary_that_is_always_cut_off_says_so(server_of, fake_model):
    chat = Chat(server_of("openai"))
    fake_model.script(Fail(413), "Gut.")
    fake_model.script(otherwise=openai(HALF, "length"), when=IS_SUMMARY)
    assert shown(chat.say(long_talk())) == ["Gut."]
    assert chat.values()["summary_text"] == f"{HALF} [The summary was cut off here.]"


@pytest.mark.parametrize("summary", ["Kurz.", Fail(400, "Auch nicht")])
def test_a_refusal_that_compacting_does_not_mend_costs_no_message(server_of, fake_model, summary):
    chat = Chat(server_of("openai"))
    fake_model.script(otherwise=Fail(400, "Werkzeuge kann ich nicht"))
    summaries = fake_model.script(otherwise=summary, when=IS_SUMMARY)
    error = error_of(chat.say(long_talk()))
    assert error["error"] == "model_error" and "Werkzeuge kann ich nicht" in error["message"]
    assert chat.texts() == [text for _, text in long_talk()["messages"]]
    assert summaries.requests and not chat.events("compaction")


def up_to(letters, status):
    return lambda request: "Gut." if len(request.text) < letters else Fail(status, "Hoppla")


def test_an_overflow_that_looks_like_an_outage_is_mended_in_the_next_turn(server_of, fake_model):
    chat = Chat(server_of("openai"))
    fake_model.script(otherwise=up_to(2000, 500))  # too little for the summary's first piece too
    assert error_of(chat.say(long_talk()))["failure"] == {"code": "SERVER", "status": 500}
    assert not chat.events("compaction")
    assert shown(chat.say("Noch da?")) == ["Gut."]
    assert len(chat.events("compaction")) == 1


@pytest.mark.parametrize("call", ["invoke", "ainvoke"])
@pytest.mark.parametrize(
    ("steps", "otherwise", "requests", "outcome"),
    [
        ([], up_to(2000, 429), None, "compacted"),
        ([], Fail(503), 2, "failed"),
        ([], Fail(429, retry_after=1), 1, "failed"),
        ([Fail(503)], "Gut.", 3, "answered"),
        ([Fail(429)], "Gut.", 3, "answered"),
        ([Fail(503), "OK"], Fail(503), 5, "failed"),
    ],
    ids=["overflow", "outage", "told-to-wait", "outage-ends", "limit-ends", "outage-returns"],
)
def test_only_an_overflow_costs_a_failing_thread_its_context(
    fake_model, call, steps, otherwise, requests, outcome
):
    script = fake_model.script(*steps, otherwise=otherwise)
    closing = {"default_headers": {"Connection": "close"}, "max_retries": 0}
    model = ChatOpenAI(model="m", base_url=fake_model.url, api_key="k", **closing)
    retry = RetryMiddleware(RetryConfig(max_retries=0, max_delay_ms=1))
    agent = create_agent(model, middleware=[CompactionMiddleware(4000, retry=retry), retry])
    given = {"messages": [*long_talk()["messages"], ("user", "Noch da?")]}
    try:
        state = agent.invoke(given) if call == "invoke" else asyncio.run(agent.ainvoke(given))
        found = "answered" if "user0" in state["messages"][0].text else "compacted"
    except TurnError as error:
        found = error.type == "model_error" and "failed"
    assert found == outcome and requests in (None, len(script.requests))


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        (Say(HALF, calls=[CALL], finish_reason="error"), "Gut."),
        (Say(HALF, calls=[CALL], finish_reason="length"), "Gut."),
        (refusing([gemini_limit("Minute")]), "Gut."),
        (Say(HALF, finish_reason="content_filter"), "FILTERED"),
        (refusing([gemini_error(400, "Kein Modell")]), "Kein Modell"),
    ],
)
def test_the_same_reply_without_a_stream_in_an_agent_of_ones_own(fake_model, reply, outcome):
    def write_file(path: str, content: str):
        """Must not run."""
        pytest.fail("A cut-off call has run")

    script = fake_model.script(reply, "Gut.")
    closing = {"default_headers": {"Connection": "close"}, "max_retries": 0}
    model = ChatOpenAI(model="m", base_url=fake_model.url, api_key="k", **closing)
    middleware = [MalformedCallMiddleware(), RetryMiddleware(RetryConfig(initial_delay_ms=1))]
    try:
        state = create_agent(model, [write_file], middleware=middleware).invoke({"messages": "Los"})
        said = state["messages"][-1].text
    except TurnError as error:
        said = str(error)
    assert outcome in said and not script.requests[0].body["stream"]


SIGNATURE = "c2lnbmF0dXJl"
SIGNED = {"google": {"thought_signature": SIGNATURE}}
THOUGHT = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}
SEALED = {"type": "reasoning.encrypted", "data": SIGNATURE, "index": 1}
REASONED_CALL = openai_chunks(
    chunk(role="assistant", reasoning_content="Mal ", reasoning_details=[THOUGHT | {"text": "a"}]),
    chunk(reasoning_content="sehen.", reasoning_details=[THOUGHT | {"text": "b"}]),
    chunk(reasoning_details=[THOUGHT | {"signature": SIGNATURE}, SEALED]),
    # Gemini gives its calls no index, and signs only the first.
    chunk(content="Moment.", tool_calls=[openai_call("", extra_content=SIGNED), openai_call("")]),
    chunk("stop"),
)


def replies_in(request):
    return [message for message in request.messages if message["role"] in ("assistant", "model")]


def has_reasoning(api, reply):
    if api == "anthropic":
        thinking = {"type": "thinking", "thinking": "Mal sehen.", "signature": SIGNATURE}
        return reply["content"][0] == thinking
    if api == "gemini":
        return reply["parts"][-1].get("thoughtSignature") == SIGNATURE
    signatures = [call.get("extra_content") for call in reply.get("tool_calls", ())]
    return (
        signatures == ([] if api == "text" else [SIGNED, None])
        and reply.get("reasoning_content") == "Mal sehen."
        and reply["reasoning_details"] == [THOUGHT | {"text": "ab", "signature": SIGNATURE}, SEALED]
    )


@pytest.mark.parametrize("api", SAYS)
def test_reasoning_returns_with_its_message_after_a_stop_and_a_compaction(
    server_of, fake_model, api
):
    chat, says = Chat(server_of(api)), SAYS[api]
    calling = {
        "openai": REASONED_CALL,
        "text": REASONED_CALL,  # which is then an answer, since only its text can hold a call
        "anthropic": anthropic("Moment.", "tool_use", call=True, thinking=SIGNATURE),
        "gemini": gemini("Moment.", call=True, signature=SIGNATURE),
    }[api]
    script = fake_model.script(calling, Stream([...]), otherwise=says("Gut."))
    fake_model.script(otherwise=says("Kurz."), when=IS_SUMMARY)
    runs = chat.server.sdk.runs
    runs.create(chat.id, "lead_agent", input=long_talk())
    if api == "text":
        runs.create(chat.id, "lead_agent", input={"messages": "Und?"}, multitask_strategy="enqueue")
    eventually(lambda: len(script.requests) == 2)
    runs.cancel(chat.id, runs.list(chat.id)[0]["run_id"], wait=True)
    assert chat.compact(keep={"type": "messages", "value": 2}).json()["compacted"]
    assert error_of(chat.say("Weiter")) is None
    assert has_reasoning(api, replies_in(script.requests[1])[-1])
    assert has_reasoning(api, replies_in(script.requests[2])[0])
    assert api == "text" or chat.values()["files"] == {CALL[1]["path"]: CALL[1]["content"]}


def test_reasoning_outlasts_a_restart_and_goes_to_no_other_provider(serve, fake_model):
    server = serve("agent", mode="delta", env=fake_model.environment())
    stopped = openai_chunks(chunk(reasoning_content="Also"), chunk(content=HALF), ...)
    chat, script = Chat(server), fake_model.script(REASONED_CALL, stopped, otherwise="Gut.")
    given = {"input": {"messages": "Los"}, "stream_mode": "messages-tuple"}
    for part in server.sdk.runs.stream(chat.id, "lead_agent", **given):
        if HALF in str(part.data):
            server.sdk.runs.cancel(chat.id, server.sdk.runs.list(chat.id)[0]["run_id"], wait=True)
    server.restart()
    chat.say("Weiter")
    chat.say("Noch mehr")
    first, cut_off, plain = replies_in(script.requests[-1])
    assert has_reasoning("openai", first)
    assert (cut_off["reasoning_content"], plain["reasoning_content"]) == ("Also", "")

    elsewhere = fake_model.url.replace("127.0.0.1", "localhost")
    chat_model(ModelConfig(name="m", base_url=elsewhere)).invoke(
        chat.values()["messages"], extra_headers={"Connection": "close"}
    )
    assert "reasoning" not in script.requests[-1].text and SIGNATURE not in script.requests[-1].text


def taking_turns(request):
    """Answer as a strict chat template does, which passes over calls and their results."""
    roles = [m["role"] for m in request.messages[1:] if m.keys() <= {"role", "content"}]
    is_accepted = roles == ["user", "assistant"] * (len(roles) // 2) + ["user"]
    return "Gut." if is_accepted else Fail(400, "Roles must alternate")


@pytest.mark.parametrize("api", ["openai", "text"])
def test_after_failed_turns_the_roles_still_alternate(server_of, fake_model, api):
    chat, picture = Chat(server_of(api)), {"type": "image_url", "image_url": {"url": "data:,"}}
    call = Say('<tool_call>{"name": "list_files", "arguments": {}}</tool_call>')
    call = call if api == "text" else Say(calls=[("list_files", {})])
    script = fake_model.script(call, Fail(401), Fail(401), otherwise=taking_turns)
    assert error_of(chat.say({"messages": [("ai", "Hallo"), ("ai", "Na?"), ("user", "eins")]}))
    assert error_of(chat.say("zwei"))
    assert error_of(chat.say({"messages": [{"role": "user", "content": [picture]}]})) is None
    assert script.requests[-1].messages[-1]["content"] == [
        {"type": "text", "text": "zwei"},
        picture,
    ]
    assert len(chat.texts()) == 8


@pytest.mark.parametrize("api", ["openai", "anthropic"])
def test_keep_alives_count_as_life_within_their_limit(fake_model, api):
    alive = [0.1, "still here" if api == "openai" else {"type": "ping"}]
    first, *rest = SAYS[api]("Gut.").events
    endless = Stream(itertools.chain([first], itertools.cycle(alive)))
    script = fake_model.script(endless, Stream([first, *alive * 6, *rest]))
    policy = RetryConfig(stream_timeout_s=0.5, keep_alive_timeout_s=1.5, initial_delay_ms=1)
    name, url = ("m", fake_model.url) if api == "openai" else (PACKAGES[api][0], fake_model.root)
    model = chat_model(ModelConfig(name=name, base_url=url, retry=policy))
    agent = create_agent(model, middleware=[RetryMiddleware(policy)])

    async def run():
        modes = ["custom", "values"]
        return [data async for _, data in agent.astream({"messages": "Los"}, stream_mode=modes)]

    _, notice, _, state = asyncio.run(run())
    assert notice["failure"]["code"] == "TIMEOUT" and len(script.requests) == 2
    assert state["messages"][-1].text == "Gut."


@pytest.mark.parametrize("name", ["llama3:8b", "qwen/qwen3:free", "mistral:7b", "anthropic:claude"])
def test_an_openai_compatible_api_gets_any_name_as_it_is(fake_model, name):
    script = fake_model.script(openai("Gut."))
    assert chat_model(ModelConfig(name=name, base_url=fake_model.url)).invoke("Los").text == "Gut."
    assert script.requests[0].body["model"] == name


@pytest.mark.parametrize("is_address_ours", [False, True])
def test_a_package_sends_its_own_key_only_to_its_own_address(
    fake_model, monkeypatch, is_address_ours
):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", fake_model.root)
    monkeypatch.setenv("ANTHROPIC_API_KEY", API_KEY)
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", API_KEY)
    url = fake_model.root if is_address_ours else None
    settings = ModelConfig(name="anthropic:claude-haiku-4-5", base_url=url, tool_protocol="text")
    script = fake_model.script(anthropic("Gut."))
    assert chat_model(settings).invoke("Los").text == "Gut."
    assert (API_KEY in str(script.requests[0].headers)) != is_address_ours
    assert context_tokens_of(settings) == 200_000
    assert context_tokens_of(ModelConfig(**settings.model_dump())) == 128_000


@pytest.mark.parametrize(
    ("name", "advice"),
    [("cohere:command-a", "pip install langchain-cohere"), ("llama3:8b", "Set model.base_url")],
)
def test_a_model_that_cannot_be_built_says_what_is_missing(name, advice):
    with pytest.raises(ImpossibleRequestError, match=advice):
        chat_model(ModelConfig(name=name))
