"""A headless Chromium, and pages that may neither log an error nor leave their origin."""

import os
import shutil
import warnings
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_PATIENCE_MS = 30_000

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script> & 你好"

#: For a test of `tests/console` that uses its fixture `server`.
in_both_setups = pytest.mark.parametrize(
    "server", ["delta_on_sqlite", "full_on_postgres"], indirect=True
)


@contextmanager
def chromium():
    """While this is open an event loop counts as running, so keep it to one module's tests."""
    path = next(filter(None, map(shutil.which, _NAMES)), None)
    if path is None:
        reason = f"The console's tests need a browser, and none of {', '.join(_NAMES)} is on PATH"
        assert not os.environ.get("REQUIRE_BROWSER"), reason
        warnings.warn(reason, stacklevel=1)  # pytest prints the reason for a skip only if asked
        pytest.skip(reason)
    expect.set_options(timeout=_PATIENCE_MS)
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=path, args=flags)


class Tab:
    """A page with a record of what it asked for. `refusals` are the statuses that it should log."""

    def __init__(self, context, server):
        self.server = server
        self.page = context.new_page()
        self.page.set_default_timeout(_PATIENCE_MS)
        self.requests, self.errors, self.refusals = [], [], set()
        self.page.on("request", lambda request: self.requests.append(request))
        self.page.on("pageerror", lambda error: self.errors.append(error.stack))
        self.page.on("dialog", lambda dialog: self.errors.append(f"alert: {dialog.message}"))
        self.page.on("console", self._logged)

    def _logged(self, message):
        if message.type in ("error", "warning"):
            self.errors.append(f"{message.text} {message.location['url']}")

    def open(self, thread=None, view=None):
        path = f"/threads/{thread}" if thread else ""
        self.page.goto(f"{self.server.url}/console{path}" + (f"?view={view}" if view else ""))
        return self.page

    def check(self):
        self.page.close()
        origin = urlsplit(self.server.url).netloc
        urls = [urlsplit(request.url) for request in self.requests]
        assert [url for url in urls if url.netloc != origin and url.scheme != "data"] == []
        expected = [f"status of {status}" for status in self.refusals]
        unexpected = [error for error in self.errors if not any(e in error for e in expected)]
        assert not unexpected, unexpected


def send(page, text):
    expect(button(page, "Send")).to_be_visible()
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def link(page, name):
    return page.get_by_role("link", name=name, exact=True)


def listed(page):
    return page.get_by_role("navigation", name="Threads").get_by_role("link")


def rows(page):
    return page.get_by_role("log").get_by_role("article")


def fits(page):
    """Whether nothing is wider than the window."""
    return page.locator("main, .scroll").evaluate_all(
        "(all) => all.every((each) => each.scrollWidth <= each.clientWidth)"
    )
