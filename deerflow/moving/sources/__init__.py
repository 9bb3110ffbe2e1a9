"""The two sources: a `database`, and a running `server`."""
