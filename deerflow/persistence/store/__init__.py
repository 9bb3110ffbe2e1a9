"""The long-term store: JSON documents by namespace and key, shared by all threads."""

from deerflow.persistence.store.sql import SqlStore

__all__ = ["SqlStore"]
