"""Real server processes for tests."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
from langgraph_sdk import get_sync_client

from support.forked import ROOT as ROOT
from support.forked import Forked, Process, clean_environment

_DEERFLOW = ["-P", "-m", "deerflow_cli"]
#: The interpreter of servers and commands. Another one lets the tests try other versions.
PYTHON = os.environ.get("SERVER_PYTHON", sys.executable)
PROJECTS = ROOT / "tests/projects"


def deerflow(*arguments, cwd, env=None, python=PYTHON):
    """Run a command to its end. One that needs other imports gets a new interpreter."""
    if python == sys.executable and "PYTHONPATH" not in (env or {}):
        with Forked(*arguments, cwd=cwd, env=env) as command:
            status = command.wait()
            return subprocess.CompletedProcess(arguments, status, command.stdout, command.stderr)
    return subprocess.run(
        [python, *_DEERFLOW, *map(str, arguments)],
        cwd=cwd,
        env=clean_environment(env),
        capture_output=True,
        text=True,
        timeout=100,
    )


def eventually(check, timeout=30):
    """Poll until `check` returns something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := check()):
        assert time.monotonic() < deadline, f"not true within {timeout} s"
        time.sleep(0.02)
    return result


class Server:
    """`deerflow serve` on a free port. `sdk` and `http` are its clients, new after each start."""

    command = "serve"

    def __init__(
        self,
        project,
        folder,
        *,
        mode="full",
        database=None,
        env=None,
        arguments=(),
        cold=False,
        python=PYTHON,
    ):
        """A `cold` one starts a new interpreter, for a test of what it imports."""
        self.cold, self.python = cold or python != sys.executable, python
        self.project = PROJECTS / project  # an absolute path stays as it is
        self.folder = Path(folder)
        self.mode = mode
        self.database = database or f"sqlite:///{self.folder / 'threads.db'}"
        self.env = env or {}
        self.arguments = arguments
        self.process = None
        self._log = self.folder / "server.log"

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    @property
    def log(self):
        """All that the server has printed since its last start."""
        return self._log.read_text()

    def start(self):
        command = [self.command, "--port", "0"]
        command += ["--project", self.project, "--database", self.database]
        command += ["--checkpoint-mode", self.mode, *self.arguments]
        environment = clean_environment({"DEERFLOW_SERVER_DRAIN_SECONDS": "0.2"} | self.env)
        with self._log.open("w") as log:
            if self.cold or "PYTHONPATH" in self.env or "--reload" in self.arguments:
                self.process = subprocess.Popen(
                    [self.python, *_DEERFLOW, *command],
                    cwd=self.folder,
                    env=environment,
                    stdout=log,
                    stderr=log,
                )
            else:
                self.process = Process(command, self.folder, environment, [self._log] * 2)

        def announced():
            assert self.process.poll() is None, self.log
            return re.search(r"URL +(\S+)\n", self.log)

        self.url = eventually(announced, timeout=90)[1]
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False, verify=False)
        self.sdk = get_sync_client(url=self.url, api_key=None, timeout=60)
        return self

    def stop(self, how=signal.SIGTERM):
        if self.process is not None:
            self.process.send_signal(how)
            self.process.wait(60)
            self.process = None
            self.http.close()
            self.sdk.close()

    def restart(self, how=signal.SIGTERM, *, mode=None, project=None):
        self.stop(how)
        self.mode = mode or self.mode
        self.project = PROJECTS / (project or self.project)
        return self.start()


class Worker(Server):
    """`deerflow worker`, whose port answers probes only."""

    command = "worker"
