"""The lead agent, and the parts that it is built from."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from deerflow.agents.lead import make_lead_agent

__all__ = ["make_lead_agent"]


def __getattr__(name: str) -> Any:
    """Keep `langchain.agents` out of a server whose project has no use for it."""
    if name != "make_lead_agent":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from deerflow.agents.lead import make_lead_agent

    return make_lead_agent
