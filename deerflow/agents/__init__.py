"""Building blocks for agents that this server runs."""
