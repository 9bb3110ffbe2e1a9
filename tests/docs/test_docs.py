"""The manual's links lead somewhere, and the README leads to each of its pages."""

import re

from support.servers import ROOT

README = ROOT / "README.md"
MANUAL = sorted((ROOT / "docs").glob("*.md"))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path if path else page).resolve(), anchor


def test_every_link_and_anchor_resolves():
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page in (README, ROOT / "CONTRIBUTING.md", ROOT / "benchmarks/README.md", *MANUAL)
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    linked = {target for target, _ in links(README)}
    assert [page.name for page in MANUAL if page.resolve() not in linked] == []
