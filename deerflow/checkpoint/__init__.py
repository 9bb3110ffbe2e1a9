"""A LangGraph checkpointer for SQLite and Postgres that stores each value once."""

from deerflow.checkpoint.saver import SqlSaver

__all__ = ["SqlSaver"]
