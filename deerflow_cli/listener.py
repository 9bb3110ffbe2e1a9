"""The socket that the server listens on."""

import os
import socket

from deerflow.config.app_config import ServerConfig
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


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
