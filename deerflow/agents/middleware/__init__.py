"""Middleware for any `create_agent`, sync or async. Give it in the order of `__all__`."""

from deerflow.agents.middleware.compaction import CompactionMiddleware
from deerflow.agents.middleware.repair import ToolCallRepairMiddleware
from deerflow.agents.middleware.retry import RetryMiddleware

__all__ = ["CompactionMiddleware", "ToolCallRepairMiddleware", "RetryMiddleware"]  # noqa: RUF022
