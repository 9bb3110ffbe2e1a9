"""Running `node` and `npm`."""

import asyncio
import os
import shutil
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from deerflow.ui.bundle import BundleError

_PATIENCE_SECONDS = 300
_MAX_OUTPUT = 4000


class MissingProgramError(BundleError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"Bundling the components in `ui` needs Node.js 20 or newer, and `{name}` is not on "
            "PATH. Install Node.js, or run `deerflow ui build` where it is installed and bring "
            "the bundle here."
        )


def find_program(name: str) -> str:
    if not (path := shutil.which(name)):
        raise MissingProgramError(name)
    return os.path.abspath(path)


async def run(
    name: str, *arguments: str, cwd: Path, failure: str, env: Mapping[str, str] | None = None
) -> str:
    """Return what the program has printed. If it fails, that follows `failure` in the error."""
    process = await asyncio.create_subprocess_exec(
        find_program(name),
        *arguments,
        cwd=cwd,
        env={**os.environ, "NO_COLOR": "1", **(env or {})},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        start_new_session=True,  # so that its children can be ended with it
    )
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            printed, _ = await process.communicate()
    except TimeoutError:
        raise BundleError(f"{failure}: {name} did not end in {_PATIENCE_SECONDS} seconds") from None
    finally:
        if process.returncode is None:
            _kill(process)
            await process.wait()
    output = printed.decode(errors="replace").strip()[:_MAX_OUTPUT]
    if process.returncode:
        raise BundleError(f"{failure}:\n{output or f'{name} exited with {process.returncode}'}")
    return output


def _kill(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)
