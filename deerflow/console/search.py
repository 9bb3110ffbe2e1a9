"""How well a thread matches what was typed into the search box."""

import re

_WORD = re.compile(r"\w+")
_UUID = re.compile(r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}")
#: Fewer digits than these occur in many UUIDs by chance: at their start, and anywhere.
_MIN_PREFIX, _MIN_PART = 4, 8


def rank_of(text: str, title: str, thread_id: str) -> int | None:
    """Return None unless each word is in the title or the id. The best match has the rank 0."""
    words, title, thread_id = text.casefold().split(), title.casefold(), thread_id.casefold()
    if not all(word in title or _is_in_id(word, thread_id) for word in words):
        return None
    if not words or words in (title.split(), [thread_id]):
        return 0
    own = {*title.split(), *_WORD.findall(title)}
    return 1 + sum(word not in own for word in words)


def _is_in_id(word: str, thread_id: str) -> bool:
    if len(word) >= _MIN_PART or not _UUID.fullmatch(thread_id):
        return word in thread_id
    return len(word) >= _MIN_PREFIX and thread_id.startswith(word)
