"""The HTTP layer. Its imports of itself are relative, as it is also `deerflow_gateway`."""
