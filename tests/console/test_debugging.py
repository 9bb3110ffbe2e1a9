"""History, Graph and the state editor in a browser."""

import json
import re

import pytest
from playwright.sync_api import expect
from support.browsing import Tab, chromium
from support.debugging import ITEMS, conversation, get, ran, values
from support.talking import SETUPS, latch, new_thread, texts, user  # noqa: F401

on_postgres = pytest.mark.parametrize("server", SETUPS[1:], indirect=True, ids="-".join)


@pytest.fixture
def server(request, shared_server):
    return shared_server("debugging", *getattr(request, "param", SETUPS[0]))


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser.new_context(viewport={"width": 1280, "height": 800}, reduced_motion="reduce")


@pytest.fixture
def tab(browser, server):
    yield (tab := Tab(browser, server))
    tab.check()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def press(control):
    control.focus()
    control.press("Enter")


def steps(page):
    return page.get_by_role("navigation", name="Checkpoints").get_by_role("link")


def tasks(page):
    return page.locator(".task > summary")


def retype(page, change):
    """Let `change` edit the JSON in the editor's box, and ask for the review."""
    box = page.get_by_label("Values")
    value = json.loads(box.input_value())
    change(value)
    box.fill(json.dumps(value))
    box.press("Control+Enter")


@on_postgres
def test_the_failed_task_is_found_mended_and_run_on(tab, server):
    thread = ran(server, "fan_out", {"items": ITEMS})
    page = tab.open(thread, "graph")
    expect(page.locator(".node.failed")).to_have_text(["work"])
    expect(page.locator(".card.failure")).to_contain_text("work #2 failed")
    press(page.get_by_role("link", name="Show it in History"))
    expect(steps(page).first).to_contain_text("Failed: work")
    expect(tasks(page)).to_have_text(
        [
            'work #0{"item":"a"}Done',
            'work #1{"item":"b"}Done',
            'work #2{"item":"bad <b>c</b>"}Failed',
            'work #4{"item":"e"}Done',
            'work #3{"item":"slow"}Cancelled',
        ]
    )
    expect(page.locator(".traceback")).to_contain_text(
        re.compile(r"debugged\.py.*in work.*ValueError: cannot work on bad <b>c</b>", re.S)
    )
    expect(page.locator("main b")).to_have_count(0)
    press(tasks(page).first)
    expect(page.locator(".task").first).to_contain_text(re.compile("Result.*done.*A"))

    press(button(page, "Edit state"))
    page.get_by_label("Part").select_option("Input of work #2")
    retype(page, lambda given: given.update(item="c"))
    expect(page.get_by_label("Review")).to_contain_text(
        "Runs next: work #2, work #3Finished, and not run again: work #0, work #1, work #4."
    )
    press(button(page, "Save and run"))
    expect(steps(page).locator(".title")).to_have_text(
        ["gather", "work ×5", "State edited", "plan", "Start", "Input"]
    )
    expect(page.locator(".state")).to_contain_text(": a b bad <b>c</b> c e slow slow")


@on_postgres
def test_subgraphs_open_in_graph_and_in_history(tab, server):
    page = tab.open(ran(server, "nested", {"url": "a.example"}), "graph")
    expect(page.locator(".card.failure")).to_contain_text("research › fetch › download failed")
    for node in ("research", "fetch"):
        press(page.get_by_role("link", name=f"Open the subgraph {node}"))
    expect(page.locator(".node")).to_have_text(["start", "resolve", "download", "end"])
    page.reload()
    expect(page.locator(".node.failed")).to_have_text(["download"])
    press(page.get_by_role("link", name="Root graph"))
    expect(page.locator(".node.failed")).to_have_text(["research ›"])

    page.get_by_role("link", name="History", exact=True).click()
    expect(steps(page).first).to_contain_text("Failed: download in research › fetch")
    expect(tasks(page)).to_have_text(["researchFailed", "fetchFailed", "downloadFailed"])
    expect(page.locator(".traceback")).to_contain_text(["in download"])
    press(page.get_by_role("link", name="Open the subgraph of fetch"))
    expect(steps(page).locator(".title")).to_have_text(["resolve", "Start", "Input"])
    expect(page.locator(".changes li")).to_have_text(["−textfound", "+textresolved"])
    expect(button(page, "Edit state")).to_have_count(0)
    press(page.get_by_role("navigation", name="Subgraph").get_by_role("link", name="research"))
    expect(page.locator(".tree [aria-current]")).to_contain_text("searchFailed: download in fetch")


def test_history_and_graph_follow_a_run(tab, server, latch):  # noqa: F811
    thread = new_thread(server.sdk, "first", graph="steps")
    page = tab.open(thread, "history")
    expect(page.get_by_text("nothing runs next")).to_be_visible()
    before = steps(page).count()
    run = latch.hold(server.sdk, thread)
    expect(tasks(page)).to_have_text(["pauseRunning"])
    assert steps(page).count() == len(get(server, thread, "checkpoints")) > before
    expect(button(page, "Edit state")).to_be_disabled()
    page.get_by_role("link", name="Graph", exact=True).click()
    expect(page.locator(".node.next")).to_have_text(["pause"])
    latch.open()
    server.sdk.runs.join(thread, run)
    expect(page.locator(".caption")).to_contain_text("Nothing runs next")


def test_a_link_to_an_old_checkpoint_selects_its_row(tab, server):
    thread = new_thread(server.sdk, *"abcdefghijklmnopqr")
    old = get(server, thread, "checkpoints", limit=99)[-2]["checkpoint_id"]
    page = tab.open(thread, f"history&checkpoint={old}")
    row = page.locator(".tree [aria-current]")
    expect(row).to_have_text("Startstep 0")
    expect(row).to_be_in_viewport()


@on_postgres
def test_a_message_of_a_long_conversation_is_edited_and_another_deleted(tab, server):
    thread = conversation(server, 150)
    old = values(server, thread)["messages"]
    page = tab.open(thread, "history")
    button(page, "Edit state").click()
    expect(page.get_by_label("Part")).to_have_value(re.compile("messages, items .* to 299"))

    def change(messages):
        messages[-1]["content"] = "<i>edited</i>"
        del messages[-2]

    retype(page, change)
    page.get_by_label("Part").select_option(index=1)
    retype(page, lambda messages: messages.insert(0, messages.pop(1)))
    expect(page.get_by_label("Review")).to_contain_text("Nothing runs next")
    expect(button(page, "Save and run")).to_be_hidden()
    with page.expect_request(lambda request: request.method == "POST") as saving:
        button(page, "Save").click()
    assert [each["op"] for each in saving.value.post_data_json["patch"]] == [
        "remove",
        "replace",
        "move",
    ]
    expect(steps(page).first).to_contain_text("State edited")
    expect(page.locator(".changes li").last).to_have_text("+messages[298].content<i>edited</i>")
    edited = old[-1] | {"content": "<i>edited</i>"}
    assert values(server, thread)["messages"] == [old[1], old[0], *old[2:-2], edited]
    assert edited["usage_metadata"]


def test_typed_values_stay_and_the_text_survives_escape_a_reload_and_refusals(tab, server):
    thread, untouched = ran(server, "typed", {}), ran(server, "typed", {})
    page = tab.open(thread, "history")
    tab.refusals = {409, 422}
    box, problem = page.get_by_label("Values"), page.get_by_role("dialog").get_by_role("alert")
    press(button(page, "Edit state"))
    expect(box).to_be_focused()
    whole = box.input_value()
    box.fill("{unfinished")
    for leave in (lambda: page.keyboard.press("Escape"), page.reload):
        leave()
        expect(box).to_have_count(0)
        press(button(page, "Edit state"))
        expect(box).to_have_value("{unfinished")
    press(button(page, "Review"))
    expect(problem).to_contain_text("this is not JSON")
    press(button(page, "Discard changes"))
    expect(box).to_have_value(whole)

    retype(page, lambda state: state.update(cuont=2))
    expect(problem).to_contain_text("The state has no key 'cuont'")
    retype(page, lambda s: (s.pop("cuont"), s["log"].append("three"), s["bag"].update(ratio=2)))
    expect(page.get_by_label("Review")).to_contain_text("Runs next: look")
    server.sdk.threads.update_state(thread, {"count": 5})
    press(button(page, "Save"))
    expect(problem).to_contain_text("The thread has changed")
    expect(page.get_by_text("the edit starts a new branch")).to_be_visible()
    press(button(page, "Review"))
    press(button(page, "Save and run"))
    expect(steps(page).first).to_contain_text("look")
    assert values(server, thread)["seen"] == server.sdk.runs.wait(untouched, "typed")["seen"] | {
        "log": "['one', 'two', 'three']",
        "bag.ratio": "2.0",
    }


def test_the_review_tells_what_a_chosen_node_would_run(tab, server):
    thread = ran(server, "fan_out", {"items": ["a", "b"]}, interrupt_before=["gather"])
    page = tab.open(thread, "history")
    button(page, "Edit state").click()
    retype(page, lambda state: state.update(note="n"))
    review = page.get_by_label("Review")
    expect(review).to_contain_text("Runs next: gather")
    page.get_by_label("Then run").select_option("What follows plan")
    expect(button(page, "Save")).to_be_hidden()
    button(page, "Review").click()
    expect(review).to_contain_text("Runs next: work #0, work #1")
    page.get_by_label("Then run").select_option("What was to run next")
    button(page, "Review").click()
    button(page, "Save").click()
    expect(page.locator(".changes li")).to_have_text(["+noten"])
    button(page, "Run from here").click()
    expect(page.locator(".state")).to_contain_text("n: a b")


def test_a_degraded_checkpoint_shows_what_can_be_read(browser, serve):
    server = serve("debugging", mode="delta")
    thread = new_thread(server.sdk, "a", graph="fragile")
    server.sdk.runs.wait(thread, "fragile", input=user("b"))
    server.env = {"CORE_BROKEN": "1"}
    tab = Tab(browser, server.restart())
    page = tab.open(thread, "history")
    expect(page.locator(".changes")).to_contain_text("ai: echo b")
    steps(page).nth(1).click()
    expect(page.locator(".checkpoint .card")).to_contain_text(
        re.compile("cannot be rebuilt.*vendor_sdk.*base.*ai: echo a.*writes")
    )
    expect(page.locator(".state")).to_contain_text("titlea")
    expect(page.locator(".changes li")).to_have_text(["+messages[2]human: b"])
    expect(tasks(page)).to_have_text(["replyDone"])
    tab.check()
