"""Commands and servers in processes of their own, forked from one that has done the imports."""

import gc
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]

#: How the names of the variables start that a server reads, or warns of.
_SETTINGS = (
    "DEERFLOW_",
    "LANGSMITH_",
    "LANGGRAPH_",
    "LOG_",
    "REDIS_",
    "DATABASE_URI",
    "POSTGRES_URI",
)

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "pytest",
        "deerflow_cli.main",
        "deerflow_cli.serve",
        "deerflow_cli.jobs",
        "deerflow_cli.importing",
        "deerflow_cli.doctor",
        "alembic.command",
        "langchain.agents",
        "langchain_openai",
        "langgraph.checkpoint.postgres",
        "numpy",
        "openai.resources.chat",
        "procrastinate",
        "sqlalchemy.dialects.postgresql",
    ]
)


def clean_environment(extra=None):
    kept = {k: v for k, v in os.environ.items() if not k.startswith(_SETTINGS)}
    return kept | {"PYTHONPATH": str(ROOT), "COLUMNS": "200"} | (extra or {})


class Process(_context.Process):
    """`deerflow`, with the methods of a `Popen`. `files` take its stdout and stderr."""

    def __init__(self, arguments, cwd, environment, files):
        super().__init__(target=_run, args=([*map(str, arguments)], cwd, environment, files))
        self.start()

    @property
    def returncode(self):
        return self.exitcode

    def poll(self):
        return self.exitcode

    def send_signal(self, number):
        if self.exitcode is None:
            os.kill(self.pid, number)

    def wait(self, timeout):
        self.join(timeout)
        assert self.exitcode is not None, f"it has not ended within {timeout} s"
        return self.exitcode


class Forked:
    """A `deerflow` command that has been started. Leaving a `with` block kills it."""

    def __init__(self, *arguments, cwd, env=None):
        self._folder = tempfile.TemporaryDirectory()
        self._files = [Path(self._folder.name, name) for name in ("stdout", "stderr")]
        for file in self._files:
            file.touch()
        self.process = Process(arguments, cwd, clean_environment(env), self._files)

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
    def stderr(self):
        return self._files[1].read_text()

    @property
    def output(self):
        return self.stdout + self.stderr

    def wait(self):
        self.process.join(100)
        assert self.process.exitcode is not None, f"it has not ended: {self.output}"
        return self.process.exitcode


def _run(arguments, cwd, environment, files):
    from deerflow_cli.main import main

    gc.freeze()  # or a collection would copy every page of the parent's
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, file in enumerate(files, 1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.path[:] = [path for path in sys.path if not Path(path).is_relative_to(ROOT / "tests")]
    sys.argv = ["deerflow", *arguments]
    main()
