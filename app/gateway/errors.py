"""The one table from errors to statuses."""

from collections.abc import Mapping

from fastapi import Response
from fastapi.exceptions import RequestValidationError

from deerflow import errors
from deerflow.config.files import dotted, explain

from .responses import json_response

_STATUSES: dict[type[Exception], int] = {
    errors.ImpossibleRequestError: 400,
    errors.UnauthenticatedError: 401,
    errors.ForbiddenError: 403,
    errors.NotFoundError: 404,
    errors.ConflictError: 409,
    errors.KeyUnavailableError: 409,
    errors.TooLargeError: 413,
    errors.InvalidInputError: 422,
    errors.UnserializableError: 422,
    RequestValidationError: 422,
    errors.TooManyError: 429,
    errors.MissingExtraError: 501,
    errors.UnavailableError: 503,
}
_HEADERS = {429: {"Retry-After": "1"}}
_MAX_PROBLEMS = 5


def status_of(error: Exception) -> int:
    if isinstance(error, errors.RefusedByHandlerError):
        return error.status
    return next((_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES), 500)


def detail_of(error: Exception) -> str:
    """Return one string, since that is all that the SDKs show."""
    if not isinstance(error, RequestValidationError):
        return str(error)
    return "; ".join(
        f"{dotted(problem['loc'][1:] or problem['loc'])}: "
        + explain(problem["type"], problem["msg"])
        for problem in error.errors()[:_MAX_PROBLEMS]
    )


def error_response(error: Exception) -> Response:
    status = status_of(error)
    return json_response({"detail": detail_of(error)}, status, _headers_of(error, status))


def _headers_of(error: Exception, status: int) -> Mapping[str, str] | None:
    if isinstance(error, errors.RefusedByHandlerError):
        return error.headers
    if isinstance(error, errors.UnauthenticatedError):
        return {"WWW-Authenticate": error.challenge}
    return _HEADERS.get(status)
