"""Middleware for any `create_agent`, sync or async. Give compaction first, and retry last."""
# ruff: noqa: E402

from deerflow.langgraph_private import AGENT_MIDDLEWARE

AGENT_MIDDLEWARE.require()  # before the imports that would fail without a reason

from deerflow.agents.middleware.compaction import CompactionMiddleware
from deerflow.agents.middleware.malformed import MalformedCallMiddleware
from deerflow.agents.middleware.repair import ToolCallRepairMiddleware
from deerflow.agents.middleware.retry import RetryMiddleware
from deerflow.runtime.worker.invocation import KEEP_SNAPSHOTS

__all__ = [
    "KEEP_SNAPSHOTS",
    "CompactionMiddleware",
    "MalformedCallMiddleware",
    "RetryMiddleware",
    "ToolCallRepairMiddleware",
]
