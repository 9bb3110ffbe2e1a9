"""The console shows each turn's usage, and the thread's."""

from playwright.sync_api import expect
from support.browsing import Tab, chromium
from support.fake_model import Say
from support.spending import REPLY, environment
from support.talking import new_thread


def test_each_turn_has_a_line_and_the_heading_has_the_sum(serve, fake_model):
    cached = {"prompt_tokens_details": {"cached_tokens": 1000}}
    steps = [
        *(Say("", calls=[("list_files", {})], prompt_tokens=1200, usage=cached), REPLY),
        *(Say("cut off", then="cut"), Say("other words", prompt_tokens=50, model="<b>dear</b>")),
    ]
    fake_model.script(*steps, when="Count my tokens")
    server = serve("console", env=environment(fake_model))
    thread = new_thread(server.sdk, "Count my tokens", graph="lead_agent")
    with chromium() as browser:
        tab = Tab(browser.new_context(), server)
        page = tab.open(thread)
        lines = page.get_by_role("log").locator(".usage")
        first = "1,300 in (1,000 cached) · 3 out · 0.0000406 USD"
        expect(lines).to_have_text([first])
        page.get_by_label("Message").fill("Go on")
        page.keyboard.press("Enter")
        rest = "no price for <b>dear</b> · 1 call with unknown tokens"
        expect(lines).to_have_text([first, f"50 in · 2 out · {rest}"])
        total = f"1,355 tokens · 0.0000406 USD, and {rest}"
        expect(page.locator(".heading .usage")).to_have_text(total)
        tab.check()
