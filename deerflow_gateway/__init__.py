"""The modules of `app.gateway`, under a name that no project's own `app` can hide."""

from pathlib import Path

__path__ = [str(Path(__file__).parent.with_name("app") / "gateway")]
