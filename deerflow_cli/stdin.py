"""What is piped or redirected into a command. A terminal counts as nothing."""

import select
import sys

#: How long a pipe may stay silent. Many programs leave their child's open, and never write to it.
_SILENCE_SECONDS = 0.2


def read(limit: int) -> bytes:
    return sys.stdin.buffer.read(limit) if _is_redirected() else b""


def has_data() -> bool:
    if not _is_redirected():
        return False
    return bool(select.select([sys.stdin], [], [], _SILENCE_SECONDS)[0] and read(1))


def _is_redirected() -> bool:
    return sys.stdin is not None and not sys.stdin.isatty()
