"""The log of a thread, as it is written by runs and followed by clients."""
