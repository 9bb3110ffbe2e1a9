"""Projects of the kinds that `deerflow dockerfile` meets, and the command."""

import sqlite3
from contextlib import closing

from support.forked import Forked

PRIVATE_KEY = "-----BEGIN PRIVATE KEY-----\nhunter2\n-----END PRIVATE KEY-----\n"
HATCH = '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'


def pyproject(name, *dependencies, more=HATCH):
    return (
        f'[project]\nname = "{name}"\nversion = "1"\nrequires-python = ">=3.11,<4"\n'
        f"dependencies = {list(dependencies)}\n{more}"
    )


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def plant_secrets(folder):
    """Write files that no image may get, for a project whose `env` is `settings/live`."""
    files = {
        ".env": "A=hunter2",
        "deep/er/.env.production": "A=hunter2",
        "settings/live": "A=hunter2\nDEERFLOW_ENCRYPTION_KEY_FILE=master\nTOKEN_FILE=token",
        "settings/other [1]": "A=hunter2",
        "langgraph.other.json": '{"env": "settings/other [1]"}',
        "master": "hunter2" * 5,
        "token": "hunter2",
        "deploy": PRIVATE_KEY,
        "account.json": '{\n "type": "service_account",\n "private_key": "-----BEGIN hunter2"\n}',
        "tls/server.pem": "hunter2",
        ".langgraph_api/threads.pckl": "hunter2",
        "notes/diary.txt": "hunter2",
        ".dockerignore": "\ufeff# mine\r\n/notes\r\n!.env\r\n",
    }
    write_files(folder, files)
    with closing(sqlite3.connect(folder / "memories", isolation_level=None)) as database:
        database.execute("CREATE TABLE hunter2 (a)")


def generate(folder, *arguments, fails=False):
    """Run `deerflow dockerfile`, and return what it has printed."""
    with Forked("dockerfile", *arguments, cwd=folder) as command:
        assert (command.wait() != 0) == fails, command.output
        assert "Traceback" not in command.output
        return command.output
