"""What runs in the process of a test's server. `deerflow serve` imports none of it."""
