"""Editing a state with a JSON Patch, which is applied to the stored, typed values."""

from deerflow.runtime.checkpoint_state.editing.edit import Edit, StatePatch, edit_state, open_state

__all__ = ["Edit", "StatePatch", "edit_state", "open_state"]
