"""What operators see of a runtime: its health, its metrics and its traces."""
