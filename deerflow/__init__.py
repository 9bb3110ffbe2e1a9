"""The library behind the thread server: storage, checkpoints and runs, with no HTTP."""

__version__ = "0.1.0"
