"""The thread protocol, which the React hooks speak."""
