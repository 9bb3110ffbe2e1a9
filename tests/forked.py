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
        self._folder = tempfile.TemporaryDirectory()
        self._files = [Path(self._folder.name, name) for name in ("stdout", "stderr")]
        for file in self._files:
            file.touch()
        given = [*map(str, arguments)], cwd, clean_environment(), self._files
        self.process = _context.Process(target=_run, args=given)
        self.process.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.join()
        self._folder.cleanup()

    @property
    def stdout(self):
        """What it has printed so far."""
        return self._files[0].read_text()

    @property
    def output(self):
        return self.stdout + self._files[1].read_text()

    def wait(self):
        self.process.join(100)
        assert self.process.exitcode is not None, f"it has not ended: {self.output}"
        return self.process.exitcode


def _run(arguments, cwd, environment, files):
    from deerflow_cli.main import main

    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, file in enumerate(files, 1):
        os.dup2(os.open(file, os.O_WRONLY), descriptor)
    sys.argv = ["deerflow", *arguments]
    main()
