"""Commands in processes of their own, forked from one that has done the slow imports."""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

from servers import clean_environment

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "pytest",
        "deerflow_cli.main",
        "deerflow_cli.jobs",
        "deerflow_cli.doctor",
        "langgraph.checkpoint.postgres",
        "sqlalchemy.dialects.postgresql",
    ]
)


class Forked:
    """A `deerflow` command that has been started. Leaving a `with` block kills it."""

    def __init__(self, *arguments, cwd):
        self._file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        given = [*map(str, arguments)], cwd, clean_environment(), self._file.name
        self.process = _context.Process(target=_run, args=given)
        self.process.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.join()
        self._file.close()

    @property
    def output(self):
        """All that it has printed so far, on both streams."""
        return Path(self._file.name).read_text()

    def wait(self):
        self.process.join(100)
        assert self.process.exitcode is not None, f"it has not ended: {self.output}"
        return self.process.exitcode


def _run(arguments, cwd, environment, file):
    from deerflow_cli.main import main

    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    with open(file, "ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.argv = ["deerflow", *arguments]
    main()
