"""Signing in, with the example of docs/authentication.md."""

import json
import re

import pytest
from playwright.sync_api import expect
from support.browsing import button, link, listed, rows, send
from support.servers import PROJECTS, ROOT, Server

#: A user is turned away, with the status in the file of their name, for as long as that exists.
REVOKING = """
from pathlib import Path

class Users(dict):
    def __getitem__(self, token):
        name = super().__getitem__(token)
        if (file := Path(__file__).with_name(name)).exists():
            raise Auth.exceptions.HTTPException(int(file.read_text()), "The token has expired")
        return name

USERS = Users(USERS)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("access")
    page = (ROOT / "docs/authentication.md").read_text()
    example = re.search(r"```python\n(from langgraph_sdk import Auth.*?)```", page, re.DOTALL)[1]
    (folder / "auth.py").write_text(example + REVOKING)
    graphs = {name: f"{PROJECTS}/core/graphs.py:{name}" for name in ("chat", "counter")}
    project = {"dependencies": ["."], "graphs": graphs, "auth": {"path": "./auth.py:auth"}}
    (folder / "langgraph.json").write_text(json.dumps(project))
    with Server(folder, folder) as server:
        yield server


@pytest.fixture
def alice(tab, server):
    """A page on which she has had a turn."""
    tab.refusals = {401, 403}
    page = tab.open()
    sign_in(page, "alice")
    page.get_by_label("Assistant").select_option("chat")
    send(page, "Of Alice")
    expect(rows(page)).to_have_count(2)
    expect(button(page, "Retry")).to_be_visible()
    yield page
    (server.folder / "alice").unlink(missing_ok=True)
    # The server breaks off a stream when its periodic check finds that the user is turned away.
    tab.errors[:] = [each for each in tab.errors if "ERR_INCOMPLETE_CHUNKED_ENCODING" not in each]


def sign_in(page, name):
    page.get_by_label("Value").fill(f"Bearer {name}-token")
    page.keyboard.press("Enter")


def revoke_at_next_turn(page, server, status):
    """Any sooner, a request in the background could bring up the prompt, and hide the composer."""

    def revoke(route):
        (server.folder / "alice").write_text(str(status))
        route.continue_()

    page.route("**/turns", revoke, times=1)


def test_the_example_lets_its_owner_see_the_graph_and_its_input(alice):
    link(alice, "Graph").click()
    expect(alice.locator(".node")).to_have_text(["start", "reply", "end"])
    button(alice, "New thread").click()
    alice.get_by_label("Assistant").select_option("counter")
    expect(alice.get_by_label("Input (JSON)")).to_be_visible()


def test_the_example_shares_only_the_default_assistants_and_only_for_reading(server):
    def call(user, method, path, **body):
        headers = {"authorization": f"Bearer {user}-token"}
        return server.http.request(method, path, json=body, headers=headers)

    assert call("alice", "POST", "/assistants", graph_id="chat", name="Hers").is_success
    found = call("bob", "POST", "/assistants/search").json()
    assert sorted(each["name"] for each in found) == ["chat", "counter"]
    default = f"/assistants/{found[0]['assistant_id']}"
    assert call("bob", "PATCH", default, name="Mine").status_code == 404
    posing = {"graph_id": "chat", "metadata": {"created_by": "system"}}
    assert call("bob", "POST", "/assistants", **posing).status_code == 403


def test_a_403_asks_for_a_credential_and_the_same_user_goes_on(alice, server):
    revoke_at_next_turn(alice, server, 403)
    send(alice, "More")
    expect(alice.get_by_role("dialog")).to_contain_text("The token has expired")
    (server.folder / "alice").unlink()
    sign_in(alice, "alice")
    expect(rows(alice).last).to_have_text("echo More")


def test_a_second_user_gets_nothing_of_the_first(alice, server, tab):
    page = alice
    button(page, "New thread").click()
    page.get_by_label("Message").fill("Her draft")
    listed(page).first.click()
    expect(button(page, "Retry")).to_be_visible()
    revoke_at_next_turn(page, server, 401)
    send(page, "Her secret")
    expect(page.get_by_role("dialog")).to_be_visible()
    expect(page.locator("main")).to_be_hidden()
    sign_in(page, "bob")
    expect(page.get_by_text("No threads yet.")).to_be_visible()
    expect(page.get_by_label("Message")).to_have_value("")
    expect(page.locator("body")).not_to_contain_text("Of Alice")
    assert sum(request.url.endswith("/turns") for request in tab.requests) == 2
