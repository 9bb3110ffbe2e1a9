"""What `deerflow dockerfile` writes and refuses. `test_builds.py` builds what it writes."""

import json
import re
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata

import pytest
import yaml
from support.images import generate, plant_secrets, pyproject, write_files
from support.scratch_projects import write_project
from support.servers import ROOT

from deerflow import __version__
from deerflow.config.project import load_project
from deerflow.errors import ConfigError
from deerflow.image.compose import compose_file
from deerflow.image.context import ignore_file
from deerflow.image.dockerfile import build_command, dockerfile
from deerflow.image.plan import plan_image
from deerflow.image.server import find_server

WHEEL = f"deerflow_threads-{__version__}-py3-none-any.whl"
URL = "https://example.test/server.tar.gz"
UV_LOCK = """
    version = 1
    [[package]]
    name = "app"
    source = { editable = "." }
    dependencies = [{ name = "tools", extra = ["more"] }, { name = "deerflow-threads" }]
    [package.dev-dependencies]
    dev = [{ name = "fixtures" }]
    [[package]]
    name = "tools"
    source = { directory = "../our tools" }
    [package.optional-dependencies]
    more = [{ name = "fork" }]
    [[package]]
    name = "fork"
    source = { git = "https://example.test/fork#1" }
    [[package]]
    name = "fixtures"
    source = { directory = "../fixtures" }
    [[package]]
    name = "deerflow-threads"
    source = { directory = "/elsewhere" }
"""


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Write a project into `agent/`, and plan its image."""
    folder = tmp_path / "agent"

    def planned(files=None, *, kept=(), extras=("postgres",), **keys):
        monkeypatch.chdir(write_project(folder, files, **keys))
        project, config = load_project(folder / "langgraph.json"), folder / "deerflow.yaml"
        config, kept = config if config.exists() else None, [folder / name for name in kept]
        return plan_image(project, config, folder / "Dockerfile", URL, extras=extras, kept=kept)

    return planned


def steps(image):
    return re.sub(r" *\\\n *", " ", dockerfile(image, "deerflow dockerfile"))


def test_the_command_writes_its_files_and_replaces_none(tmp_path):
    files = {"Dockerfile": "FROM mine", ".env": "export A='b'"}
    folder = write_project(tmp_path / "my agent", files, env=".env", api_version="1")
    before = set(folder.iterdir())
    assert "would replace Dockerfile. Pass --force" in generate(folder, "--compose", fails=True)
    assert set(folder.iterdir()) == before
    assert (folder / "Dockerfile").read_text() == "FROM mine"

    printed = generate(folder, "--compose", "--force")
    added = {file.name for file in set(folder.iterdir()) - before}
    assert added == {"Dockerfile.dockerignore", "compose.yaml", WHEEL}
    assert "api_version is ignored: it chooses" in printed
    assert "export DEERFLOW_SERVER_API_KEYS=" in printed
    assert f"--volume '{folder}/.env:/srv/project/.env:ro'" in printed
    assert generate(folder, "--compose") == printed
    text = (folder / "Dockerfile").read_text()
    assert re.findall(r"^USER .*", text, re.MULTILINE) == ["USER 10001:10001"]
    assert f"@ file:///opt/tools/{WHEEL}" in text

    site = tmp_path / "site"
    with zipfile.ZipFile(folder / WHEEL) as wheel:
        wheel.extractall(site)
    (packed,) = metadata.distributions(path=[str(site)])
    assert packed.requires == metadata.requires("deerflow-threads")
    assert {"deerflow/ui/build.mjs", "app/gateway/site.py"} <= set(map(str, packed.files))
    build = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    for package in build["targets"]["wheel"]["packages"]:
        assert (site / package).is_dir()
        assert f"COPY {package} {package}\n" in (ROOT / "backend/Dockerfile").read_text()
    script = "import deerflow_cli.main as m; print(m.__file__)"
    found = subprocess.check_output([sys.executable, "-c", script], cwd=site, text=True)
    assert found.startswith(str(site))


def test_the_health_check_under_a_prefix(plan, serve):
    image = plan(http={"mount_prefix": "/agents"})
    _, *check = json.loads(re.search(r"HEALTHCHECK .* CMD (.*)", steps(image))[1])
    server = serve(image.folder)
    variables = {"DEERFLOW_SERVER_PORT": re.search(r":(\d+)/agents", server.url)[1]}
    assert subprocess.run([sys.executable, *check], env=variables).returncode == 0


def test_secrets_stay_out(plan, tmp_path):
    plant_secrets(tmp_path / "agent")
    files = {"sample.db": "", "keys.py": "HEAD = '-----BEGIN PRIVATE KEY'"}
    files[".yarnrc.yml"] = 'npmScopes:\n  ours:\n    npmAuthToken: "npm_abc"'
    files["ui/.yarnrc.yml"] = 'npmAuthToken: "${NPM_TOKEN}"'
    image = plan(files, env="settings/live")
    withheld = {
        image.context.name(path.parent) + "/" + path.name for path in image.context.withheld
    }
    assert withheld == {
        *("./.env", "deep/er/.env.production", "settings/live", "settings/other [1]", "./master"),
        *("./token", "./deploy", "./account.json", "tls/server.pem", "./.langgraph_api"),
        *("./memories", "./sample.db", "./.yarnrc.yml"),
    }
    rules = ignore_file(image.context).splitlines()
    assert {"notes", "settings/live", "settings/other ?1?", "memories-wal", "master"} <= set(rules)
    assert rules.index("!.env") < rules.index("**/.env*")
    assert ignore_file(plan(env="settings/live", kept=["sample.db"]).context).endswith(
        "!sample.db\n"
    )
    with pytest.raises(ConfigError, match="has the project's variables or keys"):
        plan(env="settings/live", kept=["master"])


def test_a_uv_lock_brings_the_folders_that_production_needs(plan, tmp_path):
    write_files(tmp_path, {"our tools/pyproject.toml": pyproject("tools"), "fixtures/a": ""})
    files = {"pyproject.toml": pyproject("app"), "uv.lock": UV_LOCK, "requirements.txt": "six"}
    image = plan(files, dependencies=[".", "six>=1; os_name == 'posix'", "deerflow_threads"])
    assert build_command(image) == "(cd .. && docker build --tag agent --file agent/Dockerfile .)"
    assert ignore_file(image.context).splitlines()[1:5] == ["*", "!agent", "!our tools", ""]
    assert "requirements.txt is unused" in image.notes[0]
    text = steps(image)
    assert "--no-install-recommends git" in text
    assert text.index('["our tools/pyproject.toml", ') < text.index("uv export")
    assert text.index("uv sync --frozen") < text.index(" . /srv/project") < text.index("'six>=1;")
    assert "--constraint /opt/locked.txt 'six>=1;" in text
    assert "deerflow_threads" not in text
    assert f"'deerflow-threads[postgres] @ {URL}'" in text


@pytest.mark.parametrize(
    ("files", "keys", "expected"),
    [
        ({}, {"python_version": 3.13, "image_distro": "bookworm"}, "python:3.13-slim-bookworm AS"),
        ({".python-version": "3.14.1\r\n"}, {}, "FROM python:3.14-slim AS"),
        ({"pyproject.toml": '[project]\nrequires-python = "~=3.18.2"'}, {}, "FROM python:3.18-"),
        ({}, {"base_image": "ours/python:1"}, "FROM ours/python:1 AS base\nUSER root"),
        ({}, {"dockerfile_lines": ["RUN a", "USER b"]}, "\nRUN a\nUSER b\n\nUSER root\n"),
        ({}, {"pip_installer": "pip"}, ".netrc pip install 'deerflow-threads"),
        ({"pip.ini": ""}, {"pip_config_file": "pip.ini"}, "pip.conf,required=true pip install"),
        ({"redis/redis.conf": ""}, {"dependencies": ["redis"]}, " redis 'deerflow-threads"),
        ({"ours/setup.py": ""}, {"dependencies": ["ours"]}, " --editable /srv/project/ours "),
        ({}, {"keep_pkg_tools": True}, " setuptools wheel "),
        ({"pyproject.toml": pyproject("a")}, {}, " --editable /srv/project "),
        (
            {"pyproject.toml": pyproject("a", more="")},
            {},
            "-requirement /srv/project/pyproject.toml",
        ),
        ({"pyproject.toml": "", "poetry.lock": ""}, {}, "poetry install --only main"),
        (
            {"a b/requirements.txt": "six"},
            {"dependencies": ["./a b"]},
            'WORKDIR "/srv/project/a b"',
        ),
        (
            {"requirements.txt": "\ufeff-r a.txt\r\n", "a.txt": ""},
            {},
            '["a.txt", "/srv/project/a.txt"]',
        ),
        ({"u.tsx": ""}, {"ui": {"a": "u.tsx"}, "node_version": "24"}, "FROM node:24-slim AS node"),
        (
            {"u.tsx": "", "package.json": "", "package-lock.json": ""},
            {"ui": {"a": "u.tsx"}},
            "npm ci",
        ),
        ({"deerflow.yaml": "encryption: {key: $KEY}"}, {}, "threads[encryption,postgres]"),
        ({".env": "LANGGRAPH_AES_KEY=a"}, {"env": ".env"}, "threads[encryption,postgres]"),
        ({"deerflow.yaml": "server: {port: 8000}"}, {}, "EXPOSE 8000"),
    ],
)
def test_what_a_project_asks_for(plan, files, keys, expected):
    image = plan(files, **keys)
    assert expected in steps(image)
    assert image.notes == []


def test_installed_protocols_come_unless_they_are_turned_off(plan):
    extras = plan(extras=[], http={"disable_a2a": True}).extras
    assert "mcp" in extras
    assert "a2a" not in extras


def test_a_database_in_the_config_file_is_not_replaced(plan):
    assert "DEERFLOW_DATABASE_URL" not in steps(plan({"deerflow.yaml": "database: {url: $URL}"}))


@pytest.mark.parametrize(
    ("keys", "note"),
    [
        ({"base_image": "langchain/langgraph-server:0.2"}, "base_image is unused"),
        ({"base_image": "a", "python_version": "3.12"}, "python_version is unused"),
        ({"image_distro": "wolfi"}, "image_distro is unused"),
        ({"node_version": "20"}, "node_version is unused"),
        ({"env": {"API_KEY": "a", "MODE": "b"}}, "env: API_KEY will be in the image"),
    ],
)
def test_what_is_named(plan, keys, note):
    (given,) = plan(**keys).notes
    assert note in given


@pytest.mark.parametrize(
    ("files", "keys", "cause"),
    [
        ({}, {"python_version": "3.10"}, 'python_version: expected "3.11" or a later'),
        ({}, {"base_image": "a\nRUN b"}, "base_image: expected an image"),
        (
            {"pyproject.toml": '[project]\nrequires-python = ">=3.13"'},
            {"python_version": "3.11"},
            ">=3.13",
        ),
        ({"pyproject.toml": "["}, {}, "not valid TOML"),
        ({}, {"dependencies": ["./gone"]}, "./gone does not exist"),
        ({}, {"dependencies": ["/opt/ours"]}, "is an absolute path"),
        ({}, {"dependencies": ["--pre"]}, "neither a folder nor a package"),
        ({}, {"dependencies": ["git+https://me:pw@example.test/a"]}, "a URL has credentials"),
        ({"a$b/setup.py": ""}, {"dependencies": ["./a$b"]}, "A Dockerfile cannot name"),
        ({"requirements.txt": "-i https://me:pw@example.test"}, {}, "a URL has credentials"),
        ({"requirements.txt": "deerflow-threads @ file:///a"}, {}, "gets the server by itself"),
        ({"pdm.lock": ""}, {}, "Export it to a requirements.txt"),
        ({}, {"source": {"kind": "uv"}}, "source.root: there is no"),
        ({"uv.lock": UV_LOCK}, {"source": {"kind": "uv", "package": "b"}}, "expected one of app"),
        ({}, {"pip_config_file": "gone"}, "pip_config_file: there is no file"),
        ({"deerflow.yaml": "model: {api_key: pw}"}, {}, "model.api_key has a secret"),
        ({"deerflow.yaml": "database: {url: 'postgres://me:pw@a/b'}"}, {}, "url has a secret"),
    ],
)
def test_what_is_refused(plan, files, keys, cause):
    with pytest.raises(ConfigError, match=re.escape(cause)) as refusal:
        steps(plan(files, **keys))
    assert ":pw" not in str(refusal.value)


@pytest.mark.parametrize("given", ["deerflow-threads", "https://me:pw@example.test/a.whl", "a.whl"])
def test_the_server_comes_from_no_name_and_with_no_password(given):
    with pytest.raises(ConfigError, match="--server"):
        find_server(given)


def test_the_compose_file(plan):
    settings = "server: {drain_seconds: 40.5}\nencryption: {key_file: a b}\nmodel: {api_key: $M}"
    image = plan({"deerflow.yaml": settings, "a b": "key"}, env="live", http={"mount_prefix": "/a"})
    document = yaml.safe_load(compose_file(image))
    api, worker = document["services"]["api"], document["services"]["worker"]
    assert (api["command"], worker["command"][0]) == (["serve", "--no-worker"], "worker")
    assert worker["stop_grace_period"] == "61s"
    assert worker["env_file"] == [{"path": "live", "required": False}]
    assert worker["environment"]["LANGGRAPH_API_URL"] == "http://api:2024/a"
    assert {"M", "DEERFLOW_SERVER_API_KEYS"} <= api["environment"].keys()
    assert document["secrets"] == {"encryption-key": {"file": "a b"}}
    assert "API_KEYS" not in compose_file(plan(auth={"path": "./agent.py:graph"}))
