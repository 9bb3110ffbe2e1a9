"""Middleware for any `create_agent`, sync or async. Give compaction first, and retry last."""

from deerflow.agents.middleware.compaction import CompactionMiddleware
from deerflow.agents.middleware.malformed import MalformedCallMiddleware
from deerflow.agents.middleware.repair import ToolCallRepairMiddleware
from deerflow.agents.middleware.retry import RetryMiddleware
from deerflow.runtime.runs.invocation import KEEP_SNAPSHOTS

__all__ = [
    "KEEP_SNAPSHOTS",
    "CompactionMiddleware",
    "MalformedCallMiddleware",
    "RetryMiddleware",
    "ToolCallRepairMiddleware",
]
