"""docs/tutorial.md, followed as a reader would: its files, its commands and its clicks.

Only the installation and the port are replaced.
"""

import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support.browsing import Tab, chromium
from support.forked import clean_environment
from support.servers import ROOT, eventually

PAGE = (ROOT / "docs/tutorial.md").read_text()
PAGE_URL = "http://127.0.0.1:8000"
BLOCK = re.compile(r"(?:`(\S+)`:\n\n)?^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
#: The reader's new environment is this one, which has the server already.
ACTIVATE = shlex.quote(f'export PATH="{Path(sys.executable).parent}:$PATH"')
INSTALLATION = {
    "python3 -m venv .venv": f"mkdir -p .venv/bin; echo {ACTIVATE} >.venv/bin/activate",
    "pip install /path/to/checkout": "",
}


@dataclass
class Step:
    script: str
    shown: str | None = None


@dataclass
class Followed:
    url: str
    folder: Path
    banner: str
    shown_banner: str
    printed: list[str]
    shown: list[str]


def read_steps():
    """Each file and each command as shell code, with the output that the page shows for it."""
    steps = []
    for name, language, text in BLOCK.findall(PAGE):
        if language == "sh":
            steps.append(Step(text))
        elif language == "text":
            steps[-1].shown = text
        else:
            assert name, f"the page does not say where to save this:\n{text}"
            steps.append(Step(f"cat >{name} <<'END_OF_FILE'\n{text}END_OF_FILE\n"))
    return steps


def replaced(script, replacements):
    for old, new in replacements.items():
        assert script.count(old) == 1, old
        script = script.replace(old, new)
    return script


@contextmanager
def first_terminal(steps, folder):
    """Yield what the server has printed, once it listens."""
    script = replaced("".join(s.script for s in steps), INSTALLATION | {"--port 8000": "--port 0"})
    log = folder / "server.log"
    with log.open("w") as output:
        shell = subprocess.Popen(
            ["sh", "-ec", f"trap : TERM\n{script}"],  # the trap makes it wait for the server's end
            cwd=folder,
            env=clean_environment(),
            stdout=output,
            stderr=output,
            start_new_session=True,
        )

    def announced():
        assert shell.poll() is None, log.read_text()
        return "Database" in log.read_text()

    try:
        eventually(announced, timeout=90)
        yield log.read_text()
    finally:
        if shell.poll() is None:
            os.killpg(shell.pid, signal.SIGTERM)
            shell.wait(60)


def second_terminal(steps, folder, url):
    """Return what each step has printed."""
    script = replaced("printf '\\0'\n".join(step.script for step in steps), {PAGE_URL: url})
    done = subprocess.run(
        ["sh", "-ec", script],
        cwd=folder,
        env=clean_environment(),
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split("\0")


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    """The page's commands have been run, and its server is still up."""
    folder, steps = tmp_path_factory.mktemp("tutorial"), read_steps()
    [split] = [n for n, step in enumerate(steps, 1) if step.script.startswith("deerflow serve")]
    first, second = steps[:split], steps[split:]
    with first_terminal(first, folder) as banner:
        url = re.search(r"URL +(\S+)", banner)[1]
        printed = second_terminal(second, folder, url)
        shown = [step.shown or "" for step in second]
        yield Followed(url, folder, banner, first[-1].shown, printed, shown)


def test_the_commands_print_what_the_page_shows(followed):
    assert followed.shown_banner.replace(PAGE_URL, followed.url) in followed.banner
    assert followed.printed == followed.shown
    assert len([output for output in followed.shown if output]) == 3
    assert (followed.folder / code("shop/.deerflow/threads.db")).exists()


def code(text):
    assert f"`{text}`" in PAGE
    return text


def bold(label):
    assert f"**{label}**" in PAGE
    return label


def quoted(reply):
    assert f'"{reply}"' in PAGE
    return reply


def test_the_console_has_what_the_page_says_to_click(followed):
    assert f"<{PAGE_URL}/console>" in PAGE
    with chromium() as browser:
        tab = Tab(browser.new_context(viewport={"width": 1280, "height": 720}), followed)
        page = tab.open()
        card = page.get_by_label("Interrupt")
        replies = page.get_by_role("log").get_by_role("article")
        rows = page.get_by_role("navigation", name="Checkpoints").get_by_role("link")

        def row(title, step):
            return rows.filter(has_text=bold(title)).filter(has_text=bold(step))

        page.get_by_role("link", name=bold("Please refund order 42")).click()
        expect(card).to_contain_text(bold("Waiting for your answer"))
        expect(card).to_contain_text("Refund order 42?")

        page.get_by_label(bold("Answer")).fill(code("false"))
        page.get_by_role("button", name=bold("Resume")).click()
        expect(replies.last).to_have_text(quoted("Update: The refund of order 42 was declined."))

        page.get_by_role("link", name=bold("History")).click()
        new_branch, old_branch = ["model", "tools", bold("Fork")], ["model", "tools"]
        expect(rows).to_contain_text([*new_branch, *old_branch, "step 1", "Start", "Input"])

        row("model", "step 3").click()
        expect(page.locator(".state")).to_contain_text(quoted("Update: Order 42 was refunded."))

        row("model", "step 1").click()
        expect(page.get_by_text("next: tools")).to_be_visible()
        page.get_by_role("button", name=bold("Run from here")).click()
        expect(card).to_contain_text("Refund order 42?")
        page.get_by_role("link", name="History").click()
        expect(rows.filter(has_text="Fork")).to_have_count(2)
        tab.check()
