"""Images that are really built and run. `make images` runs these, and they take minutes.

CONTAINER_ENGINE is `docker` or `podman`. The tests also need `uv` and `npm` on PATH.
"""

import json
import os
import shutil
import subprocess
import time
import uuid
from contextlib import contextmanager

import pytest
from support.images import HATCH, generate, plant_secrets, pyproject, write_files
from support.scratch_projects import graph_source, write_project
from support.servers import PROJECTS, ROOT

ENGINE = os.environ.get("CONTAINER_ENGINE")
KEY, PORT = "0123456789abcdef", 8123
pytestmark = pytest.mark.skipif(not ENGINE, reason="CONTAINER_ENGINE is not set")

#: Older than the newest, and needed by the server too, so that a resolver would move it.
OLD = "markdown-it-py==3.0.0"
VERSION = "__import__('importlib.metadata').metadata.version('markdown-it-py')"
POETRY = '[build-system]\nrequires = ["poetry-core"]\nbuild-backend = "poetry.core.masonry.api"\n'


def run(*words, cwd=None, fails=False):
    done = subprocess.run(words, cwd=cwd, capture_output=True, text=True)
    assert (done.returncode != 0) == fails, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout + done.stderr if fails else done.stdout


class Container:
    def __init__(self, image, name):
        self.image, self.name = image, name

    def shell(self, script):
        return run(ENGINE, "exec", self.name, "sh", "-c", script).strip()

    def post(self, path, body):
        url, headers = f"http://127.0.0.1:{PORT}{path}", {"x-api-key": KEY}
        call = f"httpx.post({url!r}, json={body!r}, headers={headers!r}, timeout=60)"
        script = f"import httpx; print({call}.raise_for_status().text)"
        return run(ENGINE, "exec", self.name, "python", "-c", script)

    def answers(self, prefix=""):
        body = {"assistant_id": "agent", "input": {"answers": []}}
        return json.loads(self.post(f"{prefix}/runs/wait", body))["answers"]

    def wait_until_healthy(self):
        """With the image's own check, which Podman runs by itself only under systemd."""
        (details,) = json.loads(run(ENGINE, "inspect", self.name))
        check = [ENGINE, "exec", self.name, *details["Config"]["Healthcheck"]["Test"][1:]]
        deadline = time.monotonic() + 60
        while subprocess.run(check, capture_output=True).returncode:
            assert time.monotonic() < deadline, run("sh", "-c", f"{ENGINE} logs {self.name} 2>&1")
            time.sleep(0.5)


@contextmanager
def started(folder, command):
    name = f"deerflow-test-{uuid.uuid4().hex[:8]}"
    build = command.replace("docker build --tag agent", f"{ENGINE} build --tag {name}")
    run("sh", "-c", build, cwd=folder)
    variables = [f"--env=DEERFLOW_SERVER_API_KEYS={KEY}", f"--env=DEERFLOW_SERVER_PORT={PORT}"]
    try:
        run(ENGINE, "run", "--detach", "--name", name, "--network=none", *variables, name)
        container = Container(name, name)
        container.wait_until_healthy()
        assert container.shell("id -u") == "10001"
        yield container
    finally:
        subprocess.run([ENGINE, "rm", "--force", "--volumes", name], capture_output=True)
        subprocess.run([ENGINE, "rmi", name], capture_output=True)


def shipped(folder, *arguments):
    """Build with the command that `deerflow dockerfile` prints."""
    printed = generate(folder, "--extra", "postgres", *arguments)
    (line,) = [line for line in printed.splitlines() if "docker build" in line]
    return started(folder, line)


def library(folder):
    files = {"pyproject.toml": pyproject("tools-of-ours"), "src/tools_of_ours/__init__.py": "N = 7"}
    write_files(folder, files | {".env": "A=hunter2"})


def test_the_example():
    with started(ROOT, "docker build --tag agent --file backend/Dockerfile .") as container:
        body = {"assistant_id": "chat", "input": {"messages": [{"role": "user", "content": "Hi"}]}}
        assert json.loads(container.post("/runs/wait", body))["messages"][-1]["type"] == "ai"


def test_a_uv_lock_with_a_folder_outside_and_secrets(tmp_path):
    library(tmp_path / "our libs/tools")
    write_files(tmp_path, {"unrelated/file": "hunter2"})
    sources = '[tool.uv.sources]\ntools-of-ours = { path = "../our libs/tools" }\n'
    header = "import six, tools_of_ours"
    files = {
        "pyproject.toml": pyproject("app", OLD, "tools-of-ours", more=sources),
        "agent.py": graph_source(f"{VERSION}, tools_of_ours.N, os.environ['LINE']", header),
        "deerflow.yaml": "model: {api_key: $DEERFLOW_SERVER_API_KEYS}",
        "sample.db": "wanted",
    }
    folder = write_project(
        tmp_path / "my agent é",
        files,
        dependencies=[".", "six"],
        env="settings/live",
        python_version="3.12",
        dockerfile_lines=["ENV LINE=honoured", "USER nobody"],
        http={"mount_prefix": "/agents"},
    )
    run("uv", "lock", cwd=folder)
    (folder / "pyproject.toml").write_text(files["pyproject.toml"].replace("==3.0.0", ""))
    run("uv", "add", "--dev", "--no-sync", ROOT, cwd=folder)  # as the manual says
    plant_secrets(folder)
    with shipped(folder, "--keep", "sample.db") as container:
        assert container.answers("/agents") == ["3.0.0", 7, "honoured"]
        assert container.shell("python -V").startswith("Python 3.12")
        assert container.shell("grep -rl hunter2 /srv; cat sample.db") == "wanted"
        assert "without authentication" in run(
            *(ENGINE, "run", "--rm", "--network=none", f"--env=DEERFLOW_SERVER_PORT={PORT}"),
            *("--env=DEERFLOW_CONFIG=/dev/null", container.image),
            fails=True,
        )


def test_a_member_of_a_uv_workspace(tmp_path):
    library(tmp_path / "packages/tools")
    sources = "[tool.uv.sources]\ntools-of-ours = { workspace = true }\n"
    files = {
        "pyproject.toml": '[tool.uv.workspace]\nmembers = ["packages/*", "other"]\n',
        "other/pyproject.toml": pyproject("other", "six", more=""),
        "packages/app/pyproject.toml": pyproject("app", OLD, "tools-of-ours", more=HATCH + sources),
        "packages/app/app/__init__.py": "",
    }
    write_files(tmp_path, files)
    run("uv", "lock", cwd=tmp_path)
    agent = {"agent.py": graph_source(f"{VERSION}, tools_of_ours.N", "import tools_of_ours")}
    source = {"kind": "uv", "root": "../.."}
    with shipped(write_project(tmp_path / "packages/app", agent, source=source)) as container:
        assert container.answers() == ["3.0.0", 7]
        assert container.shell("ls /srv/project").split() == [
            "packages",
            "pyproject.toml",
            "uv.lock",
        ]


def test_a_poetry_lock(tmp_path):
    library(tmp_path / "tools")
    more = '[tool.poetry.dependencies]\ntools-of-ours = { path = "../tools" }\n'
    more += f'[dependency-groups]\ndev = ["six", "{OLD}"]\n{POETRY}'
    files = {
        "poetry.toml": "[virtualenvs]\nin-project = true\n",
        "pyproject.toml": pyproject("mine", "tools-of-ours", more=more),
        "mine/__init__.py": "",
        "agent.py": graph_source(f"{VERSION}, tools_of_ours.N", "import tools_of_ours"),
    }
    folder = write_project(tmp_path / "agent", files, dependencies=["."])
    shutil.copytree(ROOT, tmp_path / "checkout", ignore=shutil.ignore_patterns(".*", "tests"))
    add = ("add", "--lock", "--group", "dev", "../checkout")
    run("uv", "tool", "run", "poetry", *add, cwd=folder)
    with shipped(folder) as container:
        assert container.answers() == ["3.0.0", 7]


def test_requirements_with_pip_and_its_settings(tmp_path):
    library(tmp_path / "tools")
    files = {
        "requirements.txt": "-r more/base.txt\r\n-e ../tools  # ours\r\n",
        "more/base.txt": OLD,
        "pyproject.toml": pyproject("app", "six", more=""),
        "pip.conf": "# hunter2\n[install]\nreport = /opt/report.json\n",
        "agent.py": graph_source(f"{VERSION}, tools_of_ours.N", "import six, tools_of_ours"),
    }
    keys = {"pip_config_file": "pip.conf", "keep_pkg_tools": ["wheel"]}
    with shipped(write_project(tmp_path / "agent", files, **keys)) as container:
        assert container.answers() == ["3.0.0", 7]
        assert container.shell("ls /opt/report.json /opt/venv/bin/wheel")
        assert container.shell("grep -rl hunter2 /srv /etc/pip.conf 2>/dev/null; true") == ""


def test_requirements_with_hashes_and_a_manifest_in_a_subfolder(tmp_path):
    files = {"requirements.in": OLD, "agent.py": graph_source(VERSION)}
    write_project(tmp_path, files, dependencies=["."])
    (tmp_path / "configs").mkdir()
    (tmp_path / "langgraph.json").rename(tmp_path / "configs/live.json")
    compile_ = ("uv", "pip", "compile", "--generate-hashes", "requirements.in")
    (tmp_path / "requirements.txt").write_text(run(*compile_, cwd=tmp_path))
    flags = ("--project", "configs/live.json", "--output", "deploy/agent.Dockerfile")
    with shipped(tmp_path, *flags) as container:
        assert container.answers() == ["3.0.0"]


def test_a_bare_pyproject_with_components(tmp_path):
    shutil.copytree(PROJECTS / "ui/cards", tmp_path / "cards")
    files = {
        "pyproject.toml": pyproject("mine", "six"),
        "mine/__init__.py": "",
        "package.json": '{"dependencies": {"is-number": "7.0.0"}}',
        "agent.py": graph_source("six.PY3", "import six"),
    }
    keys = {"ui": {"agent": "./cards/index.tsx"}, "ui_config": {"shared": ["page-units"]}}
    write_project(tmp_path, files, node_version="20", **keys)
    run("npm", "install", "--package-lock-only", cwd=tmp_path)
    with (tmp_path / "cards/index.tsx").open("a") as module:
        module.write('\nimport isNumber from "is-number";\nconsole.log(isNumber(1));\n')
    with shipped(tmp_path) as container:
        assert container.answers() == [True]
        assert "<script" in container.post("/ui/agent", {"name": "weather"})
        assert container.shell("command -v node; ls -d node_modules 2>/dev/null; true") == ""


def test_a_project_without_packages_and_a_build_without_its_rules(tmp_path):
    with shipped(write_project(tmp_path)) as container:
        assert container.answers() == ["first"]
        (tmp_path / "Dockerfile.dockerignore").unlink()
        assert "may have copied secrets.\n" in run(ENGINE, "build", tmp_path, fails=True)
