"""The long-term store."""

from typing import Annotated, Any, Literal

from fastapi import Request, Response
from langgraph.store.base import NOT_PROVIDED, BaseStore
from pydantic import AfterValidator, Field, field_validator

from deerflow.errors import InvalidInputError
from deerflow.runtime.auth.store import for_user
from deerflow.runtime.options import Fields

from ...auth.rules import checks_itself, user_of_request
from ...fields import Offset, StoreLimit
from ...responses import json_response
from ...routing import make_router

router = make_router("Store", "/store")


def _check_label(label: str) -> str:
    if not label or "." in label or "\0" in label:
        raise ValueError("a label must not be empty, or hold a period or NUL")
    return label


def _check_dotted(namespace: str) -> str:
    return ".".join(map(_check_label, namespace.split(".")))


Labels = tuple[Annotated[str, AfterValidator(_check_label)], ...]


class ItemAddress(Fields):
    namespace: Labels = Field(min_length=1)
    key: str


class PutItem(ItemAddress):
    value: dict[str, Any]
    index: Literal[False] | list[str] | None = None
    ttl: float | None = Field(None, description="Minutes until the item expires.")

    @field_validator("namespace")
    @classmethod
    def _is_not_reserved(cls, namespace: Labels) -> Labels:
        if namespace[0] == "langgraph":
            raise ValueError('the first label must not be "langgraph"')
        return namespace


class SearchItems(Fields):
    namespace_prefix: Labels = ()
    filter: dict[str, Any] | None = None
    query: str | None = None
    limit: StoreLimit = 10
    offset: Offset = 0
    refresh_ttl: bool | None = None


class ListNamespaces(Fields):
    prefix: Labels = ()
    suffix: Labels = ()
    max_depth: int | None = Field(None, ge=1, lt=2**31)
    limit: StoreLimit = 100
    offset: Offset = 0


@router.put("/items", status_code=204)
@checks_itself
async def put_item(request: Request, body: PutItem) -> Response:
    ttl = NOT_PROVIDED if body.ttl is None else body.ttl
    store = _store(request)
    if body.ttl is not None and not store.supports_ttl:
        raise InvalidInputError("ttl: the project's store (store.path) does not expire items")
    await store.aput(body.namespace, body.key, body.value, body.index, ttl=ttl)
    return Response(status_code=204)


@router.get("/items")
@checks_itself
async def get_item(
    request: Request,
    namespace: Annotated[str, AfterValidator(_check_dotted)],
    key: str,
    refresh_ttl: bool | None = None,
) -> Response:
    item = await _store(request).aget(tuple(namespace.split(".")), key, refresh_ttl=refresh_ttl)
    return json_response(item and item.dict())


@router.delete("/items", status_code=204)
@checks_itself
async def delete_item(request: Request, body: ItemAddress) -> Response:
    await _store(request).adelete(body.namespace, body.key)
    return Response(status_code=204)


@router.post("/items/search")
@checks_itself
async def search_items(request: Request, body: SearchItems) -> Response:
    options = body.model_dump(exclude={"namespace_prefix"})
    try:
        found = await _store(request).asearch(body.namespace_prefix, **options)
    except (ValueError, NotImplementedError) as error:  # as LangGraph's stores refuse a filter
        raise InvalidInputError(f"The store cannot do this search: {error}") from error
    return json_response({"items": [item.dict() for item in found]})


@router.post("/namespaces")
@checks_itself
async def list_namespaces(request: Request, body: ListNamespaces) -> Response:
    return json_response({"namespaces": await _store(request).alist_namespaces(**dict(body))})


def _store(request: Request) -> BaseStore:
    return for_user(request.app.state.store, user_of_request(request))
