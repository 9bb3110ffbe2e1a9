"""Answering interrupts in a browser."""

import re

import pytest
from playwright.sync_api import expect
from support.browsing import MARKUP, button, fits, in_both_setups, rows, send
from support.fake_model import Fail, Say
from support.talking import new_thread


def email(to, **more):
    return "send_email", {"to": to, **more}


def card(page, name):
    return page.get_by_role("group", name=name, exact=True)


def outcomes(page):
    return page.locator(".call .outcome")


def call_row(page, name):
    row = page.locator(".call", has=page.locator("strong", has_text=name))
    row.locator("summary").first.click()
    return row


@pytest.fixture
def asked(tab, server, model):
    """Open a thread in which the model has made these calls, and then answers with `after`."""

    def open_thread(*calls, graph="batched", after=("Finished",)):
        model.script(Say(calls=calls), *after)
        return tab.open(new_thread(server.sdk, "Do it", graph=graph))

    return open_thread


def test_each_call_has_a_card_with_the_decisions_that_it_allows(asked):
    page = asked(
        ("look_up", {"word": "owl"}),
        email("ada", body=MARKUP, copies=1),
        ("delete_file", {"path": "/a"}),
        ("ask_user", {"question": "Colour?"}),
    )
    expect(page.locator("main .facts")).to_contain_text("delta mode")
    page.set_viewport_size({"width": 360, "height": 640})
    expect(outcomes(page)).to_have_text(["waiting", *["awaiting approval"] * 3])
    mail, delete, ask = (card(page, name) for name in ("send_email", "delete_file", "ask_user"))
    expect(mail.get_by_role("button")).to_have_text(["Approve", "Edit", "Reject"])
    expect(delete.get_by_role("button")).to_have_text(["Approve", "Reject"])
    expect(ask.get_by_role("button")).to_have_text(["Respond"])
    expect(mail).to_contain_text(MARKUP)
    expect(delete).to_contain_text("This cannot be undone.")
    problem = page.get_by_label("Interrupt").get_by_role("alert")

    button(mail, "Edit").click()
    mail.get_by_label("to", exact=True).fill("bob")
    mail.get_by_label("copies").fill("two")
    button(page, "Send 3 decisions").click()
    expect(problem).to_have_text("copies: must be a number")
    expect(mail.get_by_label("copies")).to_be_focused()
    page.keyboard.press("Control+A")
    page.keyboard.type("2\n")
    expect(problem).to_have_text("Choose what to do with delete_file.")
    button(delete, "Reject").click()
    page.keyboard.type("Keep it")
    button(ask, "Respond").click()
    page.keyboard.press("Enter")
    expect(problem).to_have_text("Response: is required")
    assert fits(page)
    page.keyboard.type("Blue\n")

    expect(rows(page).last).to_have_text("Finished")
    expect(outcomes(page)).to_have_text(["done", "done", "rejected", "answered"])
    ran = call_row(page, "send_email")
    expect(ran.locator("summary").first).to_contain_text(re.compile('"to":"bob".*edited'))
    expect(ran.locator("pre")).to_contain_text(f"Sent 2 to bob: {MARKUP!r}")
    expect(call_row(page, "delete_file")).to_contain_text("with reason: Keep it")
    expect(call_row(page, "ask_user").locator("pre")).to_have_text("Blue")


@pytest.mark.parametrize(
    ("server", "graph"),
    [
        ("delta_on_sqlite", "batched"),
        ("full_on_postgres", "per_call"),
        ("delta_on_sqlite", "nested"),
    ],
    indirect=["server"],
)
def test_the_card_comes_back_after_a_failure_and_a_stop(asked, graph):
    page = asked(email("broken"), graph=graph)
    expect(page.get_by_label("Interrupt")).to_be_focused()
    page.keyboard.press("Tab")
    expect(button(page, "Approve")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("log")).to_contain_text("The mail server is down")
    expect(page.get_by_text("You can answer again")).to_be_visible()

    page.reload()
    button(page, "Edit").click()
    page.get_by_label(re.compile("^[Tt]o$")).fill("slow")
    page.keyboard.press("Enter")
    button(page, "Stop").click()
    button(page, "Reject").click()
    page.keyboard.press("Enter")
    expect(rows(page).last).to_have_text("Finished")
    expect(outcomes(page)).to_have_text(["rejected"])
    expect(page.get_by_label("Interrupt")).to_have_count(0)


def test_a_call_that_has_finished_beside_a_failure_is_not_asked_about_again(asked):
    page = asked(email("ada"), email("eve"), graph="silent")
    for index, to in enumerate(["bob", "broken"]):
        button(page, "Edit").nth(index).click()
        page.get_by_label("to", exact=True).nth(index).fill(to)
    page.keyboard.press("Enter")
    expect(card(page, "send_email").first).to_contain_text("has finished, and will not run again")
    expect(card(page, "send_email").first).to_contain_text("bob")
    button(page, "Approve").click()
    expect(rows(page).last).to_have_text("Finished")
    expect(page.locator(".call summary")).to_have_text(
        [re.compile('"bob".*editeddone'), re.compile('"eve"}done')]
    )


def test_an_edit_without_a_notice_is_shown_on_its_own_call(asked):
    calls = Say(calls=[(*email("ada"), "call_0")])
    page = asked(*calls.calls, graph="silent_per_call", after=[calls, "Finished"])
    button(page, "Edit").click()
    page.get_by_label("To", exact=True).fill("bob")
    page.keyboard.press("Enter")
    expect(outcomes(page)).to_have_text(["done", "awaiting approval"])
    button(page, "Approve").click()
    expect(rows(page).last).to_have_text("Finished")
    expect(page.locator(".call summary")).to_have_text(
        [re.compile('"bob".*editeddone'), re.compile('"ada"}done')]
    )


def test_a_call_that_has_run_is_not_asked_about_again(asked):
    page = asked(email("ada"), graph="per_call", after=[Fail(400), "Finished"])
    button(page, "Approve").click()
    expect(button(page, "Continue")).to_be_visible()
    expect(page.get_by_label("Interrupt")).to_have_count(0)
    button(page, "Continue").click()
    expect(rows(page).last).to_have_text("Finished")


@in_both_setups
def test_a_stop_in_the_reply_after_an_answer_keeps_its_text(asked):
    page = asked(email("ada"), after=[Say("Half said", then="stall")])
    button(page, "Approve").dblclick()
    expect(rows(page).last).to_have_text("Half said")
    button(page, "Stop").click()
    expect(rows(page).last).to_have_text("Half saidStopped before the end")
    expect(outcomes(page)).to_have_text(["done"])


def test_an_edit_is_checked_against_the_tools_schema_and_others_wait(asked):
    page = asked(email("ada"), ("delete_file", {"path": "/a"}), graph="per_call")
    button(card(page, "send_email"), "Edit").click()
    page.get_by_label("copies").fill("1.5")
    button(card(page, "delete_file"), "Approve").click()
    expect(outcomes(page)).to_have_text(["awaiting approval", "done"])
    page.get_by_label("copies").press("Enter")
    expect(page.get_by_text("copies: must be a whole number")).to_be_visible()
    page.get_by_label("copies").fill("3")
    page.keyboard.press("Enter")
    expect(rows(page).last).to_have_text("Finished")
    expect(call_row(page, "send_email")).to_contain_text("Sent 3 to ada")


def test_an_agent_in_a_subgraph_streams_before_and_after_its_question(tab, server, model):
    model.script(Say("Never ending", then="stall"), Say(calls=[email("ada")]))
    model.script(Say("Still going", then="stall"), when="Sent 1 to ada")
    page = tab.open(new_thread(server.sdk, metadata={"graph_id": "nested"}))
    send(page, "Talk")
    expect(rows(page)).to_have_text(["Talk", "Never ending"])
    button(page, "Stop").click()
    expect(rows(page).last).to_have_text("Never endingStopped before the end")
    button(page, "Retry").click()
    button(page, "Approve").click()
    expect(rows(page).last).to_have_text("Still going")
    button(page, "Stop").click()
    expect(rows(page).last).to_have_text("Still goingStopped before the end")


def test_an_agent_inbox_request_keeps_the_arguments_that_were_not_edited(tab, server):
    page = tab.open(new_thread(server.sdk, "Go", graph="inbox"))
    expect(card(page, "post").get_by_role("button")).to_have_text(["Approve", "Edit", "Ignore"])
    button(page, "Edit").click()
    page.get_by_label("tags").fill('["y"]')
    page.keyboard.press("Enter")
    args = {"text": "a\r\nb", "id": 2**60, "tags": ["y"]}
    answer = [{"type": "edit", "args": {"action": "post", "args": args}}]
    expect(rows(page).last).to_have_text(repr(answer))
    button(page, "Retry").click()
    button(page, "Approve").click()
    expect(rows(page).last).to_have_text(repr([{"type": "accept", "args": None}]))


def test_a_response_schema_is_a_form_that_is_checked_before_it_is_sent(tab, server):
    thread = new_thread(server.sdk, "Go", graph="booking")
    page = tab.open(thread)
    problem = page.get_by_label("Interrupt").get_by_role("alert")
    expect(page.get_by_label("Seats")).to_have_accessible_description("For how many people")
    page.get_by_label("City").fill("Bern")
    page.get_by_label("Insured").select_option("No")
    for label, typed, complaint in [
        ("Seats", "", "seats: is required"),
        ("Seats", "10", "seats: must be at most 9"),
        ("Seats", " 2 ", "address.code: is required"),
        ("Code", "30", r"address.code: must match ^\d{4}$"),
        ("Meals", '["ham"]', r"address.code: must match ^\d{4}$"),
        ("Code", "3000", 'meals.0: must be one of "fish", "beans"'),
    ]:
        page.get_by_label(label).fill(typed)
        page.keyboard.press("Enter")
        expect(problem).to_have_text(complaint)
    assert len(server.sdk.runs.list(thread)) == 1

    button(page, "Edit as JSON").click()
    typed = page.get_by_label("Answer")
    typed.fill(typed.input_value().replace("ham", "fish"))
    button(page, "Resume").click()
    expect(rows(page).last).to_have_text(
        "Booking(seats=2, cabin='economy', insured=False, "
        "address=Address(city='Bern', code='3000'), meals=['fish'], remark=None)"
    )


@pytest.mark.parametrize("server", ["full_on_postgres"], indirect=True)
def test_parallel_questions_are_answered_one_by_one(tab, server):
    page = tab.open(new_thread(server.sdk, "Go", graph="parallel"))
    how, who = (page.get_by_label("Interrupt").filter(has_text=text) for text in ("How?", "Who?"))
    who.get_by_label("Answer").fill("Ada")
    how.get_by_label("Answer").select_option("card")
    how.get_by_label("Number").fill("0042")
    page.keyboard.press("Enter")
    expect(rows(page).last).to_have_text("Card(kind='card', number='0042')")
    expect(how).to_have_count(0)
    button(who, "Resume").click()
    expect(page.get_by_role("log")).to_contain_text("'Ada'")
