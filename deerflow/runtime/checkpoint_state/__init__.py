"""A thread's state, read and written alike in both checkpoint modes and over any checkpointer."""

from deerflow.runtime.checkpoint_state.accessor import CheckpointStateAccessor, thread_config

__all__ = ["CheckpointStateAccessor", "thread_config"]
