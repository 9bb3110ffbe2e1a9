"""Who a caller is, and what the handlers of a project's `Auth` let that caller do."""
