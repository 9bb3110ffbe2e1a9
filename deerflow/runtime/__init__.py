"""Graphs, thread state and runs."""

from deerflow.runtime.checkpoint_mode import get_checkpoint_mode
from deerflow.runtime.checkpoint_state import CheckpointStateAccessor
from deerflow.runtime.runs.manager import RunManager

__all__ = ["CheckpointStateAccessor", "RunManager", "get_checkpoint_mode"]
