"""The key `webhooks` of `langgraph.json`."""

import base64
import os
import re
from typing import Annotated

from pydantic import Field, IPvAnyNetwork

from deerflow.config.files import Section
from deerflow.config.http import HTTP_TOKEN
from deerflow.errors import ConfigError

_TEMPLATE = re.compile(r"\$\{\{\s*(.*?)\s*\}\}")
_OWN_HEADERS = re.compile(
    r"host|content-(length|type)|transfer-encoding|webhook-(id|timestamp|signature)", re.IGNORECASE
)
_MIN_KEY_BYTES = 24


class UrlPolicy(Section):
    require_https: bool = False
    allowed_domains: list[str] = []
    """Hosts, or `*.example.com` for all below one. If empty, any host is allowed."""
    allowed_ports: list[Annotated[int, Field(ge=1, le=65535)]] = []
    max_url_length: int = Field(default=2048, ge=1)
    disable_loopback: bool = True
    """False allows loopback addresses, and paths that call this server's own routes."""
    allowed_networks: list[IPvAnyNetwork] = []
    """The networks that may be called although they are not public."""


class WebhooksConfig(Section):
    url: UrlPolicy = Field(default_factory=UrlPolicy)
    env_prefix: str = "LG_WEBHOOK_"
    """What the name of each variable in a `${{ env.NAME }}` template must start with."""
    headers: dict[str, str] = {}
    signing_secret: str | None = Field(default=None, repr=False)
    timeout_seconds: float = Field(default=15, gt=0, le=3600)
    retry_seconds: list[Annotated[float, Field(ge=0, le=7 * 86400)]] = [1, 5, 30, 120, 600, 3600]
    """The pause before each retry."""

    def resolved_headers(self) -> dict[str, str]:
        headers = {}
        for name, template in self.headers.items():
            key = f"webhooks.headers.{name}"
            if not HTTP_TOKEN.fullmatch(name) or _OWN_HEADERS.fullmatch(name):
                raise ConfigError(f"{key}: not the name of a header that may be set")
            value = headers[name] = self._resolve(key, template).strip()
            if not (value.isascii() and value.isprintable()):
                raise ConfigError(f"{key}: the value must be printable ASCII")
        return headers

    def signing_key(self) -> bytes | None:
        if self.signing_secret is None:
            return None
        secret = self._resolve("webhooks.signing_secret", self.signing_secret)
        try:
            key = base64.b64decode(secret.strip().removeprefix("whsec_"), validate=True)
        except ValueError:
            key = b""
        if len(key) < _MIN_KEY_BYTES:
            raise ConfigError(
                f"webhooks.signing_secret: must be at least {_MIN_KEY_BYTES} bytes in base64. "
                "`openssl rand -base64 32` makes one."
            )
        return key

    def _resolve(self, key: str, template: str) -> str:
        def value(match: re.Match[str]) -> str:
            name = match[1].removeprefix("env.")
            if not match[1].startswith(f"env.{self.env_prefix}"):
                raise ConfigError(f"{key}: {match[0]} must name env.{self.env_prefix}…")
            if name not in os.environ:
                raise ConfigError(f"{key}: the variable {name} is not set")
            return os.environ[name]

        return _TEMPLATE.sub(value, template)
