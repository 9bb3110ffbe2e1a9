"""A conversation as Markdown."""

import re
from itertools import groupby

from deerflow.turns.transcript import Row, Transcript

_FENCE = re.compile(r" {0,3}(`{3,}(?=[^`]*$)|~{3,})(.*)")
_SECTION = re.compile(r" {0,3}(?=#{1,2}\s+(User|Assistant)[\s#]*$)")


async def export_markdown(transcript: Transcript, title: str) -> str:
    """Return what was said. Notes, tool calls and their results are left out."""
    said = [
        (row["role"], _markdown(row))
        async for row, _ in transcript.backward()
        if row["role"] != "tool" and not row["note"] and row["text"].strip()
    ]
    parts = [f"# {title}"]
    for role, group in groupby(reversed(said), lambda pair: pair[0]):
        texts = [text for _, text in group]
        for section in texts if role == "user" else ["\n\n".join(texts)]:
            parts += f"## {role.capitalize()}", section
    return "\n\n".join(parts) + "\n"


def _markdown(row: Row) -> str:
    if row["error"]:
        return f"> The turn failed: {' '.join(row['text'].split())}"
    return _contained(row["text"]) + ("\n\n> Cut off." if row["cut_off"] else "")


def _contained(text: str) -> str:
    """Keep a message from starting a section, or swallowing the next in an open code block."""
    lines, fence = [], ""
    for line in re.split(r"\r\n?|\n", text.strip("\r\n")):
        mark = _FENCE.match(line)
        if mark and not fence:
            fence = mark[1]
        elif mark and mark[1].startswith(fence) and not mark[2].strip():
            fence = ""
        elif not fence and _SECTION.match(line):
            line = "\\" + line.lstrip()
        lines.append(line)
    return "\n".join([*lines, fence] if fence else lines)
