"""Where a webhook may go. Its URL comes from a caller, who must not reach the server's network."""

import asyncio
import socket
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address

import httpx

from deerflow.config.webhooks import UrlPolicy
from deerflow.errors import InvalidInputError

_DEFAULT_PORTS = {"http": 80, "https": 443}
_NAT64 = IPv6Network("64:ff9b::/96")


class RefusedTargetError(InvalidInputError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"webhook: {cause}")


def parse_target(text: str, policy: UrlPolicy) -> httpx.URL:
    """Check all that can be told from the URL alone. One with no host is a path of this server."""
    if len(text) > policy.max_url_length:
        raise RefusedTargetError(f"must be at most {policy.max_url_length:,} characters")
    try:
        url = httpx.URL(text)
        host = url.raw_host.decode().removesuffix(".")
    except (httpx.InvalidURL, ValueError) as error:
        raise RefusedTargetError(f"not a URL: {error}") from None
    if text.startswith("/") and not text.startswith("//"):
        if policy.disable_loopback:
            raise RefusedTargetError(
                "a path of this server needs `webhooks.url.disable_loopback: false`"
            )
        return url
    schemes = ["https"] if policy.require_https else ["http", "https"]
    if url.scheme not in schemes or not host:
        raise RefusedTargetError(f"must be an {' or '.join(schemes)} URL with a host")
    port = _DEFAULT_PORTS[url.scheme] if url.port is None else url.port
    if port not in (policy.allowed_ports or range(1, 65536)):
        raise RefusedTargetError(f"port {port} is not allowed (`webhooks.url.allowed_ports`)")
    if policy.allowed_domains and not any(_covers(d, host) for d in policy.allowed_domains):
        raise RefusedTargetError(f"{host} is not in `webhooks.url.allowed_domains`")
    return url


async def resolve(url: httpx.URL, policy: UrlPolicy) -> list[str]:
    """Return the host's addresses, if every one of them is allowed."""
    loop = asyncio.get_running_loop()
    try:
        found = await loop.getaddrinfo(url.raw_host.decode(), None, type=socket.SOCK_STREAM)
    except UnicodeError:
        raise RefusedTargetError("the host is not a valid name") from None
    addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
    if not all(is_allowed(ip_address(address), policy) for address in addresses):
        raise RefusedTargetError(
            f"{url.raw_host.decode()} is not a public address. Allow it in langgraph.json, with "
            "`webhooks.url.allowed_networks` or `webhooks.url.disable_loopback: false`"
        )
    return addresses


def is_allowed(address: IPv4Address | IPv6Address, policy: UrlPolicy) -> bool:
    if isinstance(address, IPv6Address):
        translated = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    if any(address in network for network in policy.allowed_networks):
        return True
    if address.is_loopback:
        return not policy.disable_loopback
    is_site_local = isinstance(address, IPv6Address) and address.is_site_local
    return address.is_global and not (address.is_multicast or address.is_reserved or is_site_local)


def _covers(domain: str, host: str) -> bool:
    domain = domain.lower()
    return host.endswith(domain[1:]) if domain.startswith("*.") else host == domain
