"""Runs that last as long as the process, for an application that embeds the router."""

from deerflow.persistence.database import Database
from deerflow.runtime.runs.store.sql import SqlRunStore


class MemoryRunStore(SqlRunStore):
    """The same store, on a private SQLite database in memory."""

    def __init__(self) -> None:
        super().__init__(Database("sqlite://"))
