"""A conversation in a browser: what its rows show, and what is kept of what was typed."""

import re

from playwright.sync_api import expect
from support.browsing import MARKUP, button, in_both_setups, rows, send
from support.fake_model import Say
from support.servers import eventually
from support.talking import new_thread, transcript, user

PIXEL = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJ"
    "AAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)


def thread_with(server, messages):
    supersteps = [{"updates": [{"values": {"messages": messages}, "as_node": "reply"}]}]
    return server.sdk.threads.create(graph_id="chat", supersteps=supersteps)["thread_id"]


def round_of(out, status="success"):
    call = {"id": "call_0", "name": "look_up", "args": {}}
    return [
        {"type": "ai", "content": "", "tool_calls": [call]},
        {"type": "tool", "content": out, "tool_call_id": "call_0", "status": status},
    ]


def test_calls_that_share_an_id_each_have_their_own_result(tab, server):
    said = [("user", "A"), *round_of("first", "error"), ("user", "B"), *round_of("second")]
    page = tab.open(thread_with(server, [*said, round_of("")[0]]))
    expect(page.locator(".outcome")).to_have_text(["failed", "done", "no result"])
    page.locator(".call summary").first.click()
    expect(page.locator(".call pre")).to_have_text(["first"])


def test_a_stopped_call_does_not_get_the_result_of_an_earlier_one_with_its_id(tab, server, model):
    model.script(*(Say(calls=[("look_up", {"word": w}, "call_0")]) for w in ("owl", "slow")))
    page = tab.open(new_thread(server.sdk, metadata={"graph_id": "batched"}))
    send(page, "Look")
    expect(page.locator(".call summary").last).to_contain_text(re.compile('"slow"}running'))
    thread = page.url.rpartition("/")[2]
    eventually(lambda: server.sdk.threads.get_state(thread)["metadata"]["step"] >= 5)
    button(page, "Stop").click()
    expect(page.locator(".outcome")).to_have_text(["done", "stopped"])


def test_a_double_click_on_send_is_one_turn_and_a_stop_says_so(tab, server, model):
    model.script(Say("", then="stall"))
    thread = new_thread(server.sdk, metadata={"graph_id": "lead_agent"})
    page = tab.open(thread)
    page.get_by_label("Message").fill("Once")
    button(page, "Send").click()
    expect(button(page, "Stop")).to_be_visible()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    page.reload()
    assert not any(request.url.endswith("/cancel") for request in tab.requests)
    button(page, "Stop").click()
    expect(page.get_by_text("This turn was stopped")).to_be_visible()
    assert len(server.sdk.runs.list(thread)) == 1


def test_an_edit_does_not_replace_a_turn_that_has_come_since(tab, server):
    thread = new_thread(server.sdk, "Old")
    page = tab.open(thread)
    button(page, "Edit and resend").click()
    page.get_by_label("Prompt").fill("Old, edited")
    server.sdk.runs.wait(thread, "chat", input=user("Newer"))
    tab.refusals = {409}
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("is no longer the last prompt")
    expect(page.get_by_label("Prompt")).to_have_value("Old, edited")
    assert transcript(server.sdk, thread) == ["Old", "echo Old", "Newer", "echo Newer"]


@in_both_setups
def test_images_and_reasoning_show_and_an_edit_keeps_the_images(tab, server, model):
    elsewhere = f"{model.url}/cat.png"
    images = [{"type": "image_url", "image_url": {"url": url}} for url in (PIXEL, elsewhere)]
    prompt = [{"type": "text", "text": "What is this?"}, *images]
    reply = [
        {"type": "thinking", "thinking": MARKUP},
        {"type": "text", "text": "A cat"},
        {"type": "image", "url": "javascript:alert(1)"},
        {"type": "image_url"},
    ]
    thread = thread_with(
        server, [{"role": "user", "content": prompt}, {"role": "ai", "content": reply}]
    )
    page = tab.open(thread)
    expect(rows(page).first.get_by_role("img")).to_have_js_property("naturalWidth", 1)
    expect(page.get_by_role("log").get_by_role("link")).to_have_attribute("href", elsewhere)
    page.get_by_text("Reasoning").click()
    expect(page.get_by_role("log").get_by_text(MARKUP)).to_be_visible()

    button(page, "Edit and resend").click()
    page.get_by_label("Prompt").fill("And this?")
    page.keyboard.press("Enter")
    expect(rows(page).last).to_contain_text("echo")
    expect(rows(page).first.get_by_role("img")).to_be_visible()
    assert transcript(server.sdk, thread)[0] == [{"type": "text", "text": "And this?"}, *images]


def test_reasoning_shows_as_it_streams(tab, server):
    page = tab.open(new_thread(server.sdk, metadata={"graph_id": "thinking"}))
    send(page, "Think")
    page.get_by_text("Reasoning").click()
    expect(rows(page).last).to_have_text("ReasoningOne two three")
    button(page, "Stop").click()


def test_a_turn_longer_than_a_page_can_be_retried(tab, server):
    rounds = [message for n in range(21) for message in round_of(f"no {n}", "error")]
    page = tab.open(thread_with(server, [("user", "Try hard"), *rounds]))
    button(page, "Edit and resend").click()
    expect(page.get_by_label("Prompt")).to_have_value("Try hard")
    page.keyboard.press("Escape")
    button(page, "Retry").click()
    expect(rows(page)).to_have_text(["Try hard", "echo Try hard"])


def test_a_draft_and_an_edit_survive_a_reload_and_escape(tab, server):
    page = tab.open(new_thread(server.sdk, "Sent"))
    page.get_by_label("Message").fill("Not yet\nsent")
    button(page, "Edit and resend").click()
    page.keyboard.type(" again")
    page.keyboard.press("Escape")
    page.reload()
    expect(page.get_by_label("Message")).to_have_value("Not yet\nsent")
    button(page, "Edit and resend").click()
    expect(page.get_by_label("Prompt")).to_have_value("Sent again")
    button(page, "Restore the original").click()
    expect(page.get_by_label("Prompt")).to_have_value("Sent")
    page.keyboard.press("Escape")
    page.get_by_label("Message").press("Enter")
    expect(rows(page)).to_have_count(4)
    page.reload()
    expect(page.get_by_label("Message")).to_have_value("")


def test_an_error_in_a_handler_is_reported_and_the_stream_goes_on(tab, server):
    thread = new_thread(server.sdk)
    run = server.sdk.runs.create(thread, "chat", input=user("Hi"), stream_resumable=True)
    page = tab.open(thread)
    expect(rows(page)).to_have_count(2)
    seen = page.evaluate(
        """async (url) => {
          const { follow } = await import(document.querySelector("[href$='/streams.js']").href);
          const seen = [];
          const onEvent = (name) => {
            if (seen.push(name) === 2) throw new Error("The handler broke");
          };
          await follow(url, { after: "-1", onEvent, onState: (state) => seen.push(state) });
          return seen;
        }""",
        f"threads/{thread}/runs/{run['run_id']}/stream",
    )
    assert seen == ["open", "metadata", "values", "values"]
    expect(page.get_by_role("alert")).to_contain_text("The handler broke")
