"""Conversations: turns, their events and the transcript, for any graph with `messages`."""

from deerflow.errors import TurnError
from deerflow.runtime.worker.context import emit
from deerflow.turns.messages import HONEST_TURNS

__all__ = ["HONEST_TURNS", "TurnError", "emit"]
