"""The peers' virtualenvs, built once in a cache folder."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.errors import SetupError

PACKAGES = {
    "langgraph-dev": ["langgraph-api==0.16.7", "langgraph-cli[inmem]==0.4.40", "langgraph==1.3.6"],
    "aegra": [
        "aegra-api==0.11.0",
        "langgraph==1.3.6",
        # Without the lower bound pip may pick an old version that fails on import.
        "opentelemetry-instrumentation>=0.60b0",
        "uvloop",
        "httptools",
    ],
}


def programs_of(peer: str) -> Path:
    """Return the `bin` folder of the peer's virtualenv, building it if need be."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "deerflow-benchmarks" / peer
    stamp, wanted = folder / "packages.txt", "\n".join(PACKAGES[peer])
    if not (stamp.exists() and stamp.read_text() == wanted and (folder / "bin/python").exists()):
        python = _python_for_aegra() if peer == "aegra" else sys.executable
        print(f"Installing {peer} in {folder}", file=sys.stderr)
        run(python, "-m", "venv", "--clear", folder)
        run(folder / "bin/python", "-m", "pip", "install", "--quiet", *PACKAGES[peer])
        stamp.write_text(wanted)
    return folder / "bin"


def run(*command: str | Path, user: str | None = None) -> str:
    """Return what the command prints. If it fails, the error holds the end of its output."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, user=user, cwd="/")
    except OSError as error:
        raise SetupError(f"{command[0]} cannot be run: {error}") from None
    if done.returncode:
        shown = " ".join(map(str, command))
        raise SetupError(f"`{shown}` failed: {(done.stdout + done.stderr).strip()[-1000:]}")
    return done.stdout.strip()


def _python_for_aegra() -> str:
    if given := os.environ.get("AEGRA_PYTHON"):
        if not _is_new_enough(given):
            raise SetupError(f"AEGRA_PYTHON: {given} is not Python 3.12 or newer")
        return given
    names = ["python3.12", "python3.13", "python3.14", "python3"]
    candidates = [sys.executable, *filter(None, map(shutil.which, names))]
    if shutil.which("pyenv"):
        candidates += sorted(map(str, Path(run("pyenv", "root")).glob("versions/3.1*/bin/python")))
    if found := next(filter(_is_new_enough, candidates), None):
        return found
    raise SetupError("Aegra needs Python 3.12 or newer. Put one on PATH, or set AEGRA_PYTHON.")


def _is_new_enough(python: str) -> bool:
    try:
        return run(python, "-c", "import sys; print(sys.version_info >= (3, 12))") == "True"
    except SetupError:  # such as the shim of a version that pyenv has not selected
        return False
