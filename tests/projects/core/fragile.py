import os

from graphs import chat as graph

if os.environ.get("CORE_BROKEN"):
    raise ImportError("no module named vendor_sdk")

__all__ = ["graph"]
