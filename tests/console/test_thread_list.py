"""The list of threads in a browser: what adds to it, and how it is searched."""

import uuid

from playwright.sync_api import expect
from support.browsing import button, in_both_setups, listed, send
from support.servers import eventually
from support.talking import new_thread


def test_no_thread_is_stored_until_a_message_is_taken(tab_on, shared_server):
    server = shared_server("console")  # whose lead agent has no model
    thread = new_thread(server.sdk, "Hello")
    tab = tab_on(server)
    page = tab.open(thread)
    button(page, "Delete").click()
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(page.get_by_role("heading", name="Start a thread")).to_be_visible()
    button(page, "New thread").dblclick()
    expect(page.get_by_label("Message")).to_be_focused()
    page.get_by_label("Assistant").select_option("lead_agent (not ready)")
    tab.refusals = {400, 422, 503}
    send(page, "Anyone?")
    expect(page.get_by_role("alert")).to_contain_text("model")
    expect(page.get_by_label("Message")).to_have_value("Anyone?")
    assert server.sdk.threads.count() == 0
    page.get_by_label("Assistant").select_option("chat")
    button(page, "Send").click()
    expect(listed(page)).to_contain_text(["Anyone?"])
    assert server.sdk.threads.count() == 1


def test_the_best_match_comes_first(tab, server):
    word = f"report{uuid.uuid4().hex[:4].translate(str.maketrans('0123456789', 'ghijklmnop'))}"
    for number in (7, 70, 8, *range(700, 735)):
        new_thread(
            server.sdk,
            thread_id=f"7{str(uuid.uuid4())[1:]}",
            metadata={"title": f"{word} {number}"},
        )
    page = tab.open()
    page.get_by_label("Search threads").fill(f"{word} 7")
    expect(listed(page).first.locator(".title")).to_have_text(f"{word} 7")
    button(page, "Show more").click()
    expect(listed(page)).to_have_count(37)


@in_both_setups
def test_a_title_set_by_a_patch_shows_at_once(tab, server):
    thread = new_thread(server.sdk, "Before")
    page = tab.open(thread)
    expect(page.get_by_role("heading", level=1)).to_have_text("Before")
    for path in ("/threads", "/api/threads"):
        server.http.patch(f"{path}/{thread}", json={"metadata": {"title": path}})
        expect(page.get_by_role("heading", level=1)).to_have_text(path)
        expect(listed(page).first.locator(".title")).to_have_text(path)


def test_a_late_page_does_not_undo_a_change_that_has_overtaken_it(tab, server):
    thread, held = new_thread(server.sdk, "Before"), []
    tab.page.route("**/api/console/threads", lambda r: held.append((r, r.fetch())), times=1)
    page = tab.open()
    eventually(lambda: page.wait_for_timeout(1) or held)
    server.sdk.threads.update(thread, metadata={"title": "After"})
    title = page.locator(f"[data-id='{thread}'] .title")
    expect(title).to_have_text("After")
    route, response = held[0]
    listing = response.json()
    listing["threads"].append(listing["threads"][0] | {"thread_id": "late", "title": "Has come"})
    route.fulfill(json=listing)
    expect(listed(page).filter(has_text="Has come")).to_be_visible()
    expect(title).to_have_text("After")
