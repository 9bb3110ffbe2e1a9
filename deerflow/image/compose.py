"""The text of a compose file: one process that answers, two that execute runs, and Postgres."""

import math
import os
import shlex
from pathlib import Path
from typing import Any

import yaml

from deerflow.image.context import plain
from deerflow.image.plan import Image

PASSWORD, API_KEYS = "DEERFLOW_POSTGRES_PASSWORD", "DEERFLOW_SERVER_API_KEYS"

#: What a process needs after its drain, to hand back the runs that are left and to exit.
_STOP_SECONDS = 20


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def compose_path(dockerfile: Path) -> Path:
    """`Dockerfile` has `compose.yaml`, and `agent.Dockerfile` has `agent.compose.yaml`."""
    stem = dockerfile.name.replace("Dockerfile", "").strip("._-")
    return dockerfile.with_name(f"{stem}.compose.yaml".lstrip("."))


def required_variables(image: Image) -> list[str]:
    return [PASSWORD, API_KEYS] if image.needs_api_keys else [PASSWORD]


def up_command(image: Image, start: Path) -> str:
    file = _relative(compose_path(image.dockerfile), start)
    return shlex.join(["docker", "compose", "--file", file, "up", "--build"])


def compose_file(image: Image) -> str:
    folder, port = image.dockerfile.parent, image.port
    build: dict[str, Any] = {
        "context": _relative(image.context.root, folder),
        "dockerfile": image.context.name(image.dockerfile),
    }
    own = image.project.environment()
    passed = [name for name in image.settings.variables() if name not in own]
    shared: dict[str, Any] = {
        "build": build,
        "environment": {
            **{name: f"${{{name}:-}}" for name in passed},
            "DEERFLOW_DATABASE_URL": "postgresql://deerflow@postgres/deerflow",
            "PGPASSWORD": _required(PASSWORD),
            "DEERFLOW_SERVER_HOST": "0.0.0.0",
            "DEERFLOW_SERVER_PORT": str(port),
            **({API_KEYS: _required(API_KEYS)} if image.needs_api_keys else {}),
        },
        "depends_on": {"postgres": {"condition": "service_healthy"}},
        "restart": "unless-stopped",
        "stop_grace_period": f"{math.ceil(image.drain_seconds) + _STOP_SECONDS}s",
    }
    if env_file := image.project.env_file:
        shared["env_file"] = [{"path": _relative(env_file, folder), "required": False}]
    secrets = {}
    if image.pip_config:
        secrets["pip-config"] = {"file": _relative(image.pip_config, folder)}
        build["secrets"] = ["pip-config"]
    if key_file := image.settings.key_file():
        secrets["encryption-key"] = {"file": _relative(key_file, folder)}
        shared["secrets"] = ["encryption-key"]
        shared["environment"]["DEERFLOW_ENCRYPTION_KEY_FILE"] = "/run/secrets/encryption-key"
    url = {"LANGGRAPH_API_URL": f"http://api:{port}{image.project.http.mount_prefix}"}
    services = {
        "api": shared
        | {
            "command": ["serve", "--no-worker"],
            "ports": [f"127.0.0.1:${{DEERFLOW_PORT:-{port}}}:{port}"],
        },
        "worker": shared
        | {
            "environment": shared["environment"] | url,
            "command": ["worker", "--port", str(port)],
            "deploy": {"replicas": 2},
        },
        "postgres": {
            "image": "postgres:15",
            "environment": {"POSTGRES_USER": "deerflow", "POSTGRES_PASSWORD": _required(PASSWORD)},
            "volumes": ["postgres:/var/lib/postgresql/data"],
            "healthcheck": {
                # By TCP, which the server that the image starts to set itself up does not offer.
                "test": "pg_isready --host 127.0.0.1 --username deerflow",
                "interval": "2s",
                "retries": 30,
            },
            "restart": "unless-stopped",
        },
    }
    document: dict[str, Any] = {"services": services, "volumes": {"postgres": {}}}
    document |= {"secrets": secrets} if secrets else {}
    return (
        "# One process that answers, two that execute runs, and their Postgres.\n"
        f"# Put {' and '.join(required_variables(image))} in .env beside this file,\n"
        f"# from `openssl rand -hex 24`. Then: {up_command(image, folder)}\n"
    ) + yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)


def _required(name: str) -> str:
    return f"${{{name}:?set it in .env}}"


def _relative(path: Path, start: Path) -> str:
    return plain(Path(os.path.relpath(path.parent.resolve() / path.name, start)).as_posix())
