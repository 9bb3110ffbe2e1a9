"""The console in a browser. Each test also checks the browser's log, and where requests went."""

import re
import sqlite3
import threading
import uuid
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

from playwright.sync_api import expect
from support.browsing import MARKUP, button, fits, link, listed, rows, send
from support.fake_model import OVERFLOW, Fail, Say
from support.talking import new_thread, transcript, user
from support.tenants import Tenant

UNTITLED = re.compile("^Thread [0-9a-f]{8}$")
KEY = "a-key-of-enough-length"


def agent_thread(server, *prompts):
    return new_thread(server.sdk, *prompts, graph="lead_agent", metadata={"graph_id": "lead_agent"})


def steps(page):
    return page.get_by_role("navigation", name="Checkpoints").get_by_role("link")


def open_id(page):
    return page.url.partition("/threads/")[2].partition("?")[0]


def test_the_root_leads_to_a_first_conversation_by_keyboard(tab, server):
    page = tab.page
    page.goto(server.url)
    expect(page).to_have_url(f"{server.url}/console")
    page.get_by_label("Assistant").select_option("chat")
    expect(page.get_by_label("Message")).to_be_focused()
    page.keyboard.type("Grüß")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("Gott")
    page.keyboard.press("Enter")
    expect(rows(page)).to_have_text(["Grüß Gott", "echo Grüß Gott"])
    assert transcript(server.sdk, open_id(page)) == ["Grüß\nGott", "echo Grüß\nGott"]
    expect(listed(page).first).to_contain_text(re.compile(r"Grüß\sGott.*now.*Idle.*delta.* k?B"))

    new_thread(server.sdk, "Another")
    expect(listed(page).first).to_contain_text(re.compile("Another.*Idle"))
    link(page, "History").focus()
    page.keyboard.press("Enter")
    expect(steps(page)).to_have_count(3)
    steps(page).first.focus()
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Step 0")).to_be_visible()
    page.keyboard.press("/")
    expect(page.get_by_label("Search threads")).to_be_focused()
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(rows(page)).to_have_text(["Another", "echo Another"])
    page.go_back()
    expect(page.get_by_role("heading", name="Step 0")).to_be_visible()


def test_a_thread_is_made_renamed_exported_and_deleted(tab, server):
    page = tab.open()
    button(page, "New thread").click()
    page.get_by_label("Assistant").select_option("chat")
    send(page, "Hello")
    expect(rows(page)).to_have_count(2)
    thread = open_id(page)

    button(page, "Rename").click()
    page.get_by_label("Title").fill(MARKUP)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    expect(listed(page).first).to_contain_text(MARKUP)
    expect(page).to_have_title(f"{MARKUP} · deerflow")
    with page.expect_download() as download:
        button(page, "Export").click()
    assert "## Assistant\n\necho Hello" in Path(download.value.path()).read_text()

    button(page, "Delete").click()
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(page.get_by_role("heading", name="Start a thread")).to_be_visible()
    expect(listed(page).filter(has_text="你好")).to_have_count(0)
    assert server.http.get(f"/threads/{thread}").status_code == 404

    tab.open(new_thread(server.sdk))
    expect(page.get_by_role("heading", level=1)).to_have_text(UNTITLED)
    expect(page.get_by_text("Nothing here yet")).to_be_visible()
    server.sdk.threads.delete(open_id(page))
    expect(page.get_by_role("heading", name="Start a thread")).to_be_visible()
    tab.refusals = {404}
    expect(tab.open(thread).get_by_role("heading", name="No such thread")).to_be_visible()


def test_the_list_is_paged_searched_and_kept_current(tab, server):
    word = uuid.uuid4().hex[:8]
    odd = f"{word}?a=b#c%&ü"
    new_thread(server.sdk, "An odd id", thread_id=odd)
    ids = [new_thread(server.sdk, metadata={"title": f"Größe {word} {n}"}) for n in range(34)]
    page = tab.open()
    expect(listed(page)).to_have_count(30)
    button(page, "Show more").click()
    expect(listed(page).filter(has_text=word)).to_have_count(34)
    listed(page).filter(has_text="An odd id").click()
    expect(rows(page)).to_have_count(2)
    assert open_id(page) == quote(odd, safe="")

    page.get_by_label("Search threads").fill(f"{word.upper()} GRÖSSE")
    expect(listed(page)).to_have_count(30)
    page.get_by_label("Status").select_option("Waiting")
    expect(page.get_by_text("No thread matches.")).to_be_visible()
    server.sdk.runs.wait(ids[3], "approval", input=user("Go"))
    expect(listed(page)).to_contain_text([f"Größe {word} 3"])
    server.http.post(f"/api/threads/{ids[3]}/rename", json={"title": "Something else"})
    expect(listed(page)).to_have_count(0)


def test_markup_stays_text_and_markdown_loads_nothing(tab, server, model):
    answer = (
        f"# Title\n\n**bold** {MARKUP}\n\n- `<b>`\n\n| a |\n|--:|\n| 1 |\n\n```\n</pre>\n```\n\n"
        f"![chart]({model.url}/x.png) ![own](/ok) [bad](javascript:alert(3)) [good]({model.url})"
    )
    write = Say(calls=[("write_file", {"path": "/a.html", "content": MARKUP})])
    model.script(write, Say(calls=[("read_file", {"path": "/a.html"})]), answer)
    thread = agent_thread(server)
    page = tab.open(thread)
    send(page, MARKUP)
    log = page.get_by_role("log")
    expect(button(page, "Retry")).to_be_visible()
    expect(rows(page).first).to_have_text(MARKUP)
    expect(log.get_by_role("heading", name="Title")).to_be_visible()
    expect(log.locator(".prose").locator("strong, li code, td, pre")).to_have_text(
        ["bold", "<b>", "1", "</pre>"]
    )
    expect(log.get_by_role("link")).to_have_text(["Image: chart", "good"])
    for name, part in [("write_file", ".json"), ("read_file", "pre")]:
        call = log.locator("details", has_text=name)
        call.locator("summary").click()
        expect(call.locator(part)).to_contain_text(MARKUP)
    server.http.post(f"/api/threads/{thread}/notes", json={"text": MARKUP})
    expect(rows(page).last).to_have_text(f"Note{MARKUP}")
    expect(page.locator("main").locator("img, script")).to_have_count(0)
    link(page, "History").click()
    expect(page.locator(".changes")).to_contain_text(MARKUP)
    expect(page.locator("main").locator("img, script")).to_have_count(0)
    assert not any(request.url.endswith("/ok") for request in tab.requests)


def test_tokens_stream_survive_a_reload_and_can_be_stopped(tab, server, model):
    gate = threading.Event()
    model.script(Say("**One** two three", gate=gate), Say("Never ending", then="stall"))
    page = tab.open(agent_thread(server))
    send(page, "Count")
    expect(rows(page)).to_have_text(["Count", "One"])
    expect(listed(page).first).to_contain_text("Running")
    page.reload()
    expect(rows(page)).to_have_text(["Count", "One"])
    gate.set()
    expect(rows(page)).to_have_text(["Count", "One two three"])

    send(page, "Go on")
    expect(rows(page).last).to_have_text("Never ending")
    button(page, "Stop").click()
    expect(rows(page).last).to_have_text("Never endingStopped before the end")
    expect(button(page, "Send")).to_be_visible()


def test_retry_and_edit_fork_the_history(tab, server, model):
    model.script("First", "Second", "Third", "Fourth")
    page = tab.open(agent_thread(server, "Early", "Ask"))
    button(page, "Retry").click()
    expect(rows(page)).to_have_text(["Early", "First", "Ask", "Third"])
    button(page, "Edit and resend").click()
    page.get_by_label("Prompt").fill("Ask better")
    page.keyboard.press("Enter")
    expect(rows(page)).to_have_text(["Early", "First", "Ask better", "Fourth"])

    link(page, "History").click()
    answers = steps(page).filter(has_text=re.compile("^model"))
    expect(answers.locator("[data-lane='2']")).to_have_count(1)
    answers.nth(2).click()
    expect(page.locator(".changes .added")).to_contain_text(["ai: Second"])


def test_a_model_retry_shows_and_a_failure_clears_it(tab, server, model):
    first, second = threading.Event(), threading.Event()

    def after(gate, step):
        return lambda _: gate.wait(60) and step

    model.script(
        Say("Dropped words", then="cut"), after(first, Fail(503)), after(second, Fail(503))
    )
    page = tab.open(agent_thread(server))
    progress = page.locator("main").get_by_role("status")
    send(page, "Try")
    expect(progress).to_contain_text("retry 1 of 2")
    expect(rows(page)).to_have_text(["Try"])
    first.set()
    expect(progress).to_contain_text("retry 2 of 2")
    page.reload()
    expect(progress).to_contain_text("(503): retry 2 of 2")
    second.set()
    expect(rows(page).last).to_contain_text(re.compile("This turn failed.*SERVER, status 503"))
    expect(progress).to_be_empty()
    expect(listed(page).first).to_contain_text("Failed")


def test_compaction_points_and_exhaustion_show(tab, server, model):
    model.script("One", "Two", "The gist", otherwise=OVERFLOW)
    thread = agent_thread(server, "A", "B")
    page = tab.open(thread)
    expect(rows(page)).to_have_count(4)
    keep = {"keep": {"type": "messages", "value": 2}}
    assert server.http.post(f"/api/threads/{thread}/compact", json=keep).json()["compacted"]
    page.get_by_text("Compacted").click()
    expect(page.get_by_role("log")).to_contain_text(
        re.compile("AOneCompacted.*The gist.*BTwo", re.S)
    )
    send(page, "C")
    expect(rows(page).last).to_contain_text("Context compression exhausted")
    expect(page.locator("main").get_by_role("status")).to_be_empty()
    link(page, "The checkpoint from before").first.click()
    expect(page.locator(".state")).to_contain_text("ai: One")


def test_mail_shows_as_it_arrives_and_leads_to_its_sender(tab, server):
    sender, recipient = new_thread(server.sdk, "Sender"), new_thread(server.sdk, "Recipient")
    page = tab.open(recipient)
    expect(rows(page)).to_have_count(2)
    pair = {"thread_ids": [sender, recipient], "labels": ["planner", "archivist"]}
    route = server.http.post("/api/mailbox/pairs", json=pair).json()["routes"][0]["route_id"]
    token = server.http.post(f"/api/threads/{sender}/mailbox/capability", json={}).json()["token"]
    server.http.post(
        f"/api/mailbox/routes/{route}/messages",
        json={"body": MARKUP, "idempotency_key": "once"},
        headers={"x-mailbox-capability": token},
    )
    expect(rows(page).nth(2)).to_have_text(f"Mail from planner{MARKUP}")
    link(page, "planner").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Sender")


def test_another_threads_events_leave_the_open_one_alone(tab, server, model):
    gate = threading.Event()
    model.script(Say("Mine alone", gate=gate), when="my prompt")
    model.script(Fail(503), Fail(503), Fail(503), when="their prompt")
    mine, theirs = agent_thread(server), agent_thread(server)
    page = tab.open(mine)
    send(page, "my prompt")
    expect(rows(page)).to_have_text(["my prompt", "Mine"])
    server.http.post(f"/api/threads/{theirs}/turns", json={"text": "their prompt"})
    expect(listed(page).filter(has_text="their prompt")).to_contain_text("Failed")
    expect(page.locator("main").get_by_role("status")).to_have_text("Running")

    listed(page).filter(has_text="their prompt").click()
    expect(rows(page).last).to_contain_text("This turn failed")
    gate.set()
    expect(listed(page).filter(has_text="my prompt")).to_contain_text("Idle")
    server.sdk.threads.delete(mine)
    expect(listed(page).filter(has_text="my prompt")).to_have_count(0)
    expect(rows(page)).to_contain_text(["their prompt", "This turn failed"])
    assert (rows(page).count(), open_id(page)) == (2, theirs)


def test_an_interrupt_takes_an_answer_and_the_graph_marks_what_is_next(tab, server):
    page = tab.open(new_thread(server.sdk, "Ship it", graph="approval"), "graph")
    expect(page.locator(".node")).to_have_text(["start", "ask", "pause", "act", "end"])
    expect(page.locator(".edge")).to_have_count(4)
    expect(page.locator(".node.next")).to_have_text(["ask"])
    link(page, "Conversation").click()
    expect(page.get_by_label("Interrupt")).to_contain_text("go on?")
    page.get_by_label("Answer").fill("false")
    page.keyboard.press("Enter")
    expect(rows(page)).to_have_text(["Ship it", "answer False", "done"])
    expect(page.get_by_label("Interrupt")).to_have_count(0)
    expect(page.get_by_label("Message")).to_be_focused()

    server.sdk.runs.wait(open_id(page), "approval", input=user("More"), interrupt_before=["ask"])
    button(page, "Continue").click()
    expect(page.get_by_label("Interrupt")).to_contain_text("go on?")


def test_a_graph_without_messages_takes_json_and_runs_from_an_edited_state(tab, server):
    page = tab.open()
    page.get_by_label("Assistant").select_option("review")
    box = page.get_by_label("Input (JSON)")
    box.fill("{topic")
    box.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("This is not JSON")
    box.fill('{"topic": "owls"}')
    box.press("Enter")
    expect(page.locator(".state")).to_contain_text("owls: 2")

    link(page, "History").click()
    expect(steps(page).locator(".title")).to_have_text(
        ["write", "recall, search ×2", "plan", "Start", "Input"]
    )
    expect(button(page, "Run from here")).to_be_disabled()
    steps(page).filter(has_text="Start").click()
    expect(page.get_by_text("next: plan")).to_be_visible()
    button(page, "Edit state").click()
    page.get_by_label("Values").fill('{"topic": "bats", "findings": []}')
    button(page, "Review").click()
    button(page, "Save").click()
    expect(page.get_by_role("dialog")).to_have_count(0)
    expect(page.locator(".changes li")).to_have_text(["−topicowls", "+topicbats"])
    expect(steps(page).first).to_contain_text("State edited")
    button(page, "Run from here").click()
    expect(page.locator(".state")).to_contain_text("bats: 2")

    link(page, "History").click()
    button(page, "Edit state").click()
    page.get_by_label("Values").fill('{"findings": [9007199254740993]}')
    button(page, "Review").click()
    button(page, "Save").click()
    expect(page.locator(".state")).to_contain_text("findings1 item09007199254740993")

    link(page, "Graph").click()
    expect(page.locator(".node")).to_have_count(6)
    boxes = [node.bounding_box() for node in page.locator(".node").all()]
    assert len({(box["x"], box["y"]) for box in boxes}) == 6
    assert boxes[0]["y"] < min(box["y"] for box in boxes[1:])


def test_storage_is_plotted_and_a_long_history_is_paged(tab, server):
    thread = new_thread(server.sdk, *(uuid.uuid4().hex * 10 for _ in range(18)))
    page = tab.open(thread, "storage")
    last = server.http.get(f"/api/console/threads/{thread}/storage").json()["points"][-1]
    # Half a byte more, since JavaScript rounds a tie up.
    sizes = [f"{(last[key] + 0.5) / 1000:.3g} kB" for key in ("stored", "snapshots")]
    expect(page.get_by_role("definition")).to_contain_text([*sizes, "×", "54"])
    expect(page.locator(".trace")).to_have_count(2)
    page.get_by_role("img", name="Bytes by step").press("ArrowLeft")
    expect(page.locator("figcaption")).to_contain_text("Up to checkpoint 53")
    link(page, "History").click()
    button(page, "Show older").click()
    expect(steps(page)).to_have_count(54)


def test_a_long_thread_opens_with_a_page_like_a_short_one(tab, server):
    def cost(length):
        said = [{"role": ("user", "ai")[n % 2], "content": f"**{n:04}**"} for n in range(length)]
        thread = server.sdk.threads.create(
            graph_id="chat",
            metadata={"title": "Long"},
            supersteps=[{"updates": [{"values": {"messages": said}, "as_node": "reply"}]}],
        )["thread_id"]
        tab.requests.clear()
        page = tab.open(thread)
        expect(rows(page).last).to_have_text(f"{length - 1:04}")
        expect(rows(page).last).to_be_in_viewport()
        asked = [request for request in tab.requests if thread in request.url]
        sizes = {r.url.replace(thread, ""): len(r.response().body()) for r in asked}
        return sizes, page.locator("main *").count()

    (short, few), (long, many) = cost(20), cost(2000)
    assert long.keys() == short.keys()
    assert sum(long.values()) < 2 * sum(short.values())
    assert many <= 2 * few
    tab.page.locator(".scroll").evaluate("(scroller) => scroller.scrollTo(0, 0)")
    expect(rows(tab.page)).to_have_count(80)
    expect(rows(tab.page).nth(40)).to_be_in_viewport()


def test_a_narrow_dark_screen_has_a_drawer_and_no_overflow(tab, server):
    thread = new_thread(server.sdk, "wide" * 100)
    tab.page.set_viewport_size({"width": 360, "height": 640})
    tab.page.emulate_media(color_scheme="dark")
    page = tab.open()
    expect(page.locator("body")).to_have_css("background-color", "rgb(23, 25, 26)")
    button(page, "Show threads").click()
    listed(page).first.click()
    expect(page.get_by_role("navigation", name="Threads")).to_be_hidden()
    assert open_id(page) == thread
    views = {"Conversation": ".reply", "History": ".state", "Graph": ".node", "Storage": ".trace"}
    for view, part in views.items():
        link(page, view).click()
        expect(page.locator(part).first).to_be_attached()
        assert fits(page), view


def test_trouble_is_explained_behind_an_api_key(tab_on, serve):
    server = serve("console", mode="delta")
    delta = new_thread(server.sdk, "Written in delta")
    broken = new_thread(server.sdk, "Still readable", graph="fragile")
    server.http.post(f"/api/threads/{broken}/convert", json={"to": "full"})
    damaged = new_thread(server.sdk, "Lost")
    with closing(sqlite3.connect(server.folder / "threads.db")) as database, database:
        newest = "SELECT max(thread_key) FROM df_threads"
        database.execute(f"UPDATE df_checkpoints SET record = x'00' WHERE thread_key = ({newest})")
    server.env = {"CORE_BROKEN": "1", "DEERFLOW_SERVER_API_KEYS": KEY}
    tab = tab_on(server.restart(mode="full"))
    tab.refusals = {401, 500}
    page = tab.open(delta)
    page.get_by_label("API key").fill("not the key")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("A valid API key is needed")
    page.get_by_label("API key").fill(f" {KEY} ")
    page.keyboard.press("Enter")

    expect(page.locator("main")).to_contain_text(
        "requires delta mode, and this server runs in full"
    )
    button(page, "Convert to full mode").click()
    expect(rows(page)).to_have_text(["Written in delta", "echo Written in delta"])
    send(page, "Again")
    expect(rows(page).last).to_have_text("echo Again")

    tab.open(broken)
    expect(page.locator("main")).to_contain_text(re.compile("Degraded read.*named vendor_sdk"))
    expect(rows(page)).to_have_text(["Still readable", "echo Still readable"])
    expect(page.get_by_label("Message")).to_be_disabled()
    link(page, "History").click()
    expect(button(page, "Edit state")).to_be_disabled()
    tab.open(damaged)
    expect(page.get_by_role("log")).to_contain_text(f"of thread {damaged} is damaged")
    expect(button(page, "Delete")).to_be_enabled()
    assert not any(KEY in request.url for request in tab.requests)
    button(page, "Sign out").click()
    expect(page.get_by_label("API key")).to_be_visible()


def test_a_user_of_a_projects_auth_sees_their_own_threads(tab_on, shared_server):
    server = shared_server("tenants")
    ada, bob = Tenant(server), Tenant(server)
    ada.run(ada.thread(title="Of Ada"), "chat", user("Hello"))
    bob.thread(title="Of Bob")
    tab = tab_on(server)
    tab.refusals = {401}
    page = tab.open()
    page.get_by_label("Value").fill(ada.headers["authorization"])
    page.keyboard.press("Enter")
    listed(page).click()
    expect(rows(page)).to_have_count(2)
    bob.thread(title="Of Bob too")
    send(page, "More")
    expect(rows(page)).to_have_count(4)
    expect(listed(page)).to_have_count(1)


def test_it_works_under_a_prefix_beside_a_projects_app(tab_on, shared_server):
    server = shared_server("website")
    tab = tab_on(server)
    page = tab.open()
    page.get_by_label("Input (JSON)").fill("{}")
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile(f"{server.url}/console/threads/.+"))
    page.reload()
    expect(page.locator(".state")).to_contain_text(open_id(page))
    assert all(request.url.startswith(server.url) for request in tab.requests)
