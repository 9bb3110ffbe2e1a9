"""The settings of the mailbox."""

from pydantic import Field

from deerflow.config.files import Section


class MailboxConfig(Section):
    max_hops: int = Field(default=20, ge=1, le=10**6)
    """How long a chain of messages may get in which each is sent because of the one before."""
    max_pending: int = Field(default=1000, ge=1, le=10_000)
    """How many messages may wait for one thread."""
    max_pending_characters: int = Field(default=4_000_000, ge=100_000)
    """How much text may wait for one thread."""
    capability_seconds: float = Field(default=86_400, gt=0, le=10**9)
    """How long a capability lasts, unless it is asked to expire sooner."""
