"""What the tests of moving in share."""

import json
import re
from datetime import datetime

from support.forked import Forked
from support.peers import PROJECT

AS_ADMIN = "--header", "Authorization: Bearer pass-for-root"


def run_import(folder, source, *arguments, database=None, project=PROJECT, env=None, status=0):
    """Return all that the command prints. A server is read as its admin."""
    database = database or f"sqlite:///{folder / 'threads.db'}"
    where = ["--database", database, *(["--project", project] if project else [])]
    if source.startswith("http") and "--header" not in arguments:
        where += AS_ADMIN
    with Forked("import", "--from", source, *arguments, *where, cwd=folder, env=env) as command:
        assert command.wait() == status, command.output
        assert "Traceback" not in command.output, command.output
        return command.stderr + command.stdout


def left_behind(report):
    """Return the lines of that part, by each thread that they name."""
    found = {}
    for line, ids in re.findall(r"^  (\d.*)\n    (.*)", report.partition("Left behind:")[2], re.M):
        for thread_id in ids.split(", "):
            found.setdefault(thread_id, []).append(line)
    return found


def variant(folder, auth=None, **keys):
    """Write a project with the graphs of `moving`, and these keys or this source of `auth`."""
    graphs = json.loads((PROJECT / "langgraph.json").read_text())["graphs"]
    manifest = {
        "dependencies": [".", str(PROJECT)],
        "graphs": {name: f"moving_graphs:{name}" for name in graphs},
    }
    if auth:
        head = "from moving_auth import Auth, authenticate\nauth = Auth()\n"
        (folder / "other_auth.py").write_text(f"{head}auth.authenticate(authenticate)\n{auth}")
        manifest["auth"] = {"path": "./other_auth.py:auth"}
    (folder / "langgraph.json").write_text(json.dumps(manifest | keys))
    return folder


def picked(row, *names):
    """Servers spell a time in different ways."""
    return {
        name: datetime.fromisoformat(row[name]) if name.endswith("_at") else row[name]
        for name in names
    }


def texts(values):
    return [message["content"] for message in values["messages"]]
