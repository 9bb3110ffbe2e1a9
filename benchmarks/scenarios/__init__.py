"""What is measured. Each scenario starts servers of its own, and returns its figures."""
