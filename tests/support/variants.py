"""The project `services` with other keys in its `langgraph.json`."""

import json
import shutil
from contextlib import asynccontextmanager, closing
from sqlite3 import connect

from deerflow.config.app_config import AppConfig
from deerflow.config.project import load_project
from deerflow.runtime.assembly import open_runtime
from deerflow.runtime.graphs.registry import GraphRegistry
from support.servers import PROJECTS

SERVICES = PROJECTS / "services"


def variant(folder, **keys):
    """Write the project, with these keys replaced, to `folder`."""
    project = shutil.copytree(SERVICES, folder / "project", dirs_exist_ok=True)
    file = project / "langgraph.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))
    return project


@asynccontextmanager
async def runtime_on(database_url, **keys):
    """Open the project's runtime in this process. Its chores run once, and then only if woken."""
    file = SERVICES / "langgraph.json"
    project = load_project(file)
    project = project.model_validate({"file": file, "graphs": project.graphs} | keys)
    config = AppConfig(database={"url": database_url}, server={"sweep_seconds": 3600})
    async with open_runtime(config, project, GraphRegistry.load(project)) as runtime:
        yield runtime


def rows_in(file, table):
    with closing(connect(file)) as connection:
        return connection.execute(f"SELECT count(*) FROM {table}").fetchone()[0]
