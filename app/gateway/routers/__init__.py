"""The routes. `sdk` has those at the root, and the other modules those under `/api`."""
