"""Values stored once: a thread's state as a graph of immutable, content-addressed nodes.

`docs/storage.md` describes the format.
"""
