"""Where a request comes from."""

from starlette.types import Scope

_PROXY_HEADERS = frozenset(
    {
        b"forwarded",
        b"via",
        b"x-forwarded-for",
        b"x-forwarded-host",
        b"x-forwarded-proto",
        b"x-real-ip",
    }
)


def is_direct_and_local(scope: Scope) -> bool:
    """Whether the client is on this machine, and is no proxy that speaks for another."""
    address = scope["client"][0] if scope.get("client") else ""
    is_loopback = address.startswith(("127.", "::ffff:127.")) or address == "::1"
    return is_loopback and _PROXY_HEADERS.isdisjoint(dict(scope["headers"]))
