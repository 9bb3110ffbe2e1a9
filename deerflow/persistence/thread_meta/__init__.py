"""The row that describes a thread: its status, metadata and latest values."""
