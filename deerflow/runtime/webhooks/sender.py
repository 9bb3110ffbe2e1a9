"""One attempt to deliver a webhook, with the headers of the Standard Webhooks specification."""

import asyncio
import base64
import hmac
import ssl
from contextlib import suppress
from functools import cache
from typing import Any

import httpx

from deerflow import __version__
from deerflow.config.webhooks import WebhooksConfig
from deerflow.persistence.columns import now
from deerflow.persistence.deliveries import Delivery
from deerflow.runtime.webhooks.targets import parse_target, resolve

#: For one of a host's several addresses, so that the others get their turn.
_CONNECT_SECONDS = 3


class Sender:
    def __init__(self, config: WebhooksConfig) -> None:
        self._config = config
        self._key = config.signing_key()
        self._headers = httpx.Headers({"user-agent": f"deerflow-threads/{__version__}"})
        self._headers.update(config.resolved_headers())

    async def send(self, delivery: Delivery, own_app: Any) -> int:
        """Return the answer's status. `own_app` is the ASGI application that a path calls."""
        url = parse_target(delivery.url, self._config.url)
        async with asyncio.timeout(self._config.timeout_seconds):
            if url.is_relative_url:
                if own_app is None:
                    raise ConnectionError("the server's routes are not ready")
                url = url.copy_with(scheme="http", host="localhost")
                return await _status(httpx.ASGITransport(own_app), self._request(delivery, url))
            *others, last = await resolve(url, self._config.url)
            for address in others:
                with suppress(httpx.ConnectError, httpx.ConnectTimeout):
                    return await self._post(delivery, url, address, _CONNECT_SECONDS)
            return await self._post(delivery, url, last, None)

    async def _post(
        self, delivery: Delivery, url: httpx.URL, address: str, connect_seconds: float | None
    ) -> int:
        """Connect to the address that was checked: a second look-up might give another."""
        request = self._request(delivery, url)
        request.url = url.copy_with(host=address)
        request.extensions = {
            "sni_hostname": url.raw_host.decode(),
            "timeout": {"connect": connect_seconds},
        }
        return await _status(httpx.AsyncHTTPTransport(await asyncio.to_thread(_tls)), request)

    def _request(self, delivery: Delivery, url: httpx.URL) -> httpx.Request:
        at = now()
        timestamp, headers = str(int(at.timestamp())), self._headers.copy()
        if delivery.push:
            body, message_id = delivery.payload, delivery.push["message_id"]
            headers.update(delivery.push["target"]["headers"])
        else:
            body = b'%b,"webhook_sent_at":"%b"}' % (delivery.payload[:-1], at.isoformat().encode())
            message_id = delivery.run_id
        headers["content-type"] = "application/json"
        headers["webhook-id"], headers["webhook-timestamp"] = message_id, timestamp
        if self._key:
            digest = hmac.digest(self._key, f"{message_id}.{timestamp}.".encode() + body, "sha256")
            headers["webhook-signature"] = "v1," + base64.b64encode(digest).decode()
        request = httpx.Request("POST", url, headers=headers, content=body)
        if url.userinfo:
            return next(httpx.BasicAuth(url.username, url.password).auth_flow(request))
        return request


async def _status(transport: httpx.AsyncBaseTransport, request: httpx.Request) -> int:
    """A bare transport follows no redirect, uses no proxy, reads no body and logs no URL."""
    async with transport:
        response = await transport.handle_async_request(request)
        await response.aclose()
        return response.status_code


@cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()
