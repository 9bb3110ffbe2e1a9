"""The header `Idempotency-Key`, on the requests that create runs."""

from starlette.requests import HTTPConnection, Request

from app.gateway.access import user_of_request
from deerflow.errors import InvalidInputError
from deerflow.persistence.idempotency import IdempotencyKey

_MAX_LENGTH = 255


async def key_of(request: HTTPConnection, thread_id: str | None) -> IdempotencyKey | None:
    """A key belongs to one caller and one thread, so nobody can tell which others have used."""
    given = request.headers.get("idempotency-key")
    # A WebSocket's headers are not those of each command that it carries.
    if given is None or not isinstance(request, Request):
        return None
    key = given.removeprefix('"').removesuffix('"')  # the IETF's draft puts it in quotes
    if not 0 < len(key) <= _MAX_LENGTH:
        raise InvalidInputError(f"Idempotency-Key: must have 1 to {_MAX_LENGTH} characters")
    user = user_of_request(request)
    return IdempotencyKey.of(key, [user and user.identity, thread_id], await request.json())
