"""The limit on open streams."""

from deerflow.errors import TooManyError


class Slots:
    """One for each stream, wait or WebSocket of this process."""

    def __init__(self, limit: int) -> None:
        self.taken = 0
        self._limit = limit

    def take(self) -> None:
        if self.taken >= self._limit:
            raise TooManyError(
                f"The server has {self._limit:,} streams open, which is its limit "
                "(server.max_open_streams). Try again soon."
            )
        self.taken += 1

    def give_back(self) -> None:
        self.taken -= 1
