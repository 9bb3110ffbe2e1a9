"""What a message may be. The command checks that too, before it makes a request."""

import re

from deerflow.errors import InvalidInputError, TooLargeError

MAX_BODY_CHARACTERS = 100_000
MAX_KEY_CHARACTERS = 255
MAX_INBOX_PAGE = 200

_SURROGATE = re.compile("[\ud800-\udfff]")


def check_body(body: str) -> None:
    if len(body) > MAX_BODY_CHARACTERS:
        raise TooLargeError(f"The body is longer than {MAX_BODY_CHARACTERS:,} characters")
    _check_text(body, "The body")


def check_key(key: str) -> None:
    if len(key) > MAX_KEY_CHARACTERS:
        raise InvalidInputError(
            f"The idempotency key is longer than {MAX_KEY_CHARACTERS} characters"
        )
    _check_text(key, "The idempotency key")


def _check_text(text: str, name: str) -> None:
    if not text.strip():
        raise InvalidInputError(f"{name} is blank")
    if "\0" in text:
        raise InvalidInputError(f"{name} has a NUL character")
    if _SURROGATE.search(text):
        raise InvalidInputError(f"{name} is not valid UTF-8")
