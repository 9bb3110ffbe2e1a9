"""Who is calling, and whether the route admits them."""
