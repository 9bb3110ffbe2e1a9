"""The socket that the server listens on."""

import ipaddress
import os
import socket

from deerflow.config.project import Project
from deerflow.config.server import ServerConfig
from deerflow.errors import ConfigError


def bind(server: ServerConfig) -> socket.socket:
    """Take the port first, so that a clash shows before any run is resumed."""
    host = server.host.strip("[]")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, server.port), family=family)
    except (OSError, TypeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else "no address has this name"
        raise ConfigError(
            f"Cannot listen on {server.host} port {server.port}: {cause}. "
            "Choose another with --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def check_exposure(server: ServerConfig, project: Project, listener: socket.socket) -> None:
    """Refuse to serve other machines without authentication. The address decides, not its name."""
    if project.auth and server.api_keys:
        raise ConfigError(
            f"server.api_keys is set, and {project.file} has `auth`. Use one of the two: "
            "the project's `authenticate` can check keys too."
        )
    is_local = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    if not (is_local or project.auth or server.api_keys or server.allow_anonymous):
        raise ConfigError(
            f"Will not listen on {server.host} without authentication: whoever reaches the port "
            "could read and run everything. Set DEERFLOW_SERVER_API_KEYS, add `auth` to "
            "langgraph.json, or pass --allow-anonymous."
        )


def url_of(listener: socket.socket) -> str:
    return _url(*listener.getsockname()[:2])


def local_url(host: str, port: int) -> str:
    """Return the URL at which this machine reaches a server that listens on `host`."""
    host = host.strip("[]")
    return _url({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)


def _url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
