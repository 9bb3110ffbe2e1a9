"""The server's own folder in a project."""

from contextlib import suppress
from pathlib import Path


def keep_out_of_git(folder: Path) -> None:
    """Make the folder. The default database lies in it, and conversations must not be committed."""
    with suppress(OSError):  # it is there already, or its first use will say what is wrong
        folder.mkdir()
        (folder / ".gitignore").write_text("*\n")
