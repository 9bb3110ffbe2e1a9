"""The assistants that a caller may use, as tools."""

import asyncio
import base64
import hashlib
import re
import unicodedata
from collections import OrderedDict
from collections.abc import Hashable
from datetime import UTC, datetime
from weakref import WeakKeyDictionary

from starlette.requests import Request

from deerflow import jsonio
from deerflow.config.app_config import get_app_config
from deerflow.errors import ForbiddenError, GraphUnavailableError, InvalidInputError
from deerflow.persistence.assistants import Assistant
from deerflow.runtime.assistants import default_assistant_id
from deerflow.runtime.auth.users import current_user, stored
from deerflow.runtime.checkpoint_state.channels import Graph

from ..assistants import graph_of, interface_of, runnable_assistants
from ..services import runtime_of
from .library import Json
from .signatures import Signature

#: Narrower than MCP's own rule, since clients pass a tool's name on to the APIs of models.
_VALID_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
#: Leaves room for the server's name, which many clients put before it.
_STEM_LENGTH = 32
_HASH_LENGTH = 8
#: Besides the graphs' own. It is generous, since many clients read only the first page.
_PAGE_SIZE = 1000
_MAX_REMEMBERED = 4096

_signatures: WeakKeyDictionary[Graph, Signature] = WeakKeyDictionary()
#: A factory makes a graph for each assistant, and far fewer graphs are kept than a page has.
_by_assistant: OrderedDict[Hashable, Signature] = OrderedDict()


async def list_tools(request: Request, cursor: str | None) -> Json:
    """A cursor is the place of an assistant, so it holds while others come and go."""
    after = _place_in(cursor) if cursor else None
    size = min(_PAGE_SIZE, get_app_config().server.max_page_size)
    own, others = [], []
    for name, assistant in (await _by_name(request)).items():
        if assistant.assistant_id == default_assistant_id(assistant.definition.graph_id):
            own.append((name, assistant))
        elif after is None or (assistant.created_at, assistant.assistant_id) > after:
            others.append((name, assistant))
    page = ([] if after else own) + others[:size]
    more = {"nextCursor": _cursor_after(page[-1][1])} if len(others) > size else {}
    return {"tools": [await _describe(request, *each) for each in page]} | more


async def find_tool(request: Request, name: str) -> Assistant | None:
    runtime = runtime_of(request)
    if name in runtime.graphs and _VALID_NAME.fullmatch(name):
        return await runtime.assistants.get(name)
    return (await _by_name(request)).get(name)


async def signature_of(request: Request, assistant: Assistant) -> Signature:
    user, factory = current_user.get(), runtime_of(request).graphs.factory
    settings = jsonio.dumps([assistant.assistant_id, assistant.definition, user and stored(user)])
    key = factory(assistant.definition.graph_id), hashlib.sha256(settings).digest()
    signature = _by_assistant.pop(key, None) or await _signature_of_graph(request, assistant)
    _by_assistant[key] = signature
    if len(_by_assistant) > _MAX_REMEMBERED:
        _by_assistant.popitem(last=False)
    return signature


async def _signature_of_graph(request: Request, assistant: Assistant) -> Signature:
    graph = await graph_of(request, assistant)
    if graph not in _signatures:
        interface = await interface_of(request, assistant)
        _signatures[graph] = await asyncio.to_thread(Signature.of, graph, interface)
    return _signatures[graph]


async def _by_name(request: Request) -> dict[str, Assistant]:
    """A graph's own assistant has the graph's id. Any other has a hash of its own id after its
    name, so that what it is called depends neither on other assistants nor on who asks."""
    runtime = runtime_of(request)
    graphs = {default_assistant_id(graph_id): graph_id for graph_id in runtime.graphs.ids}
    try:
        assistants = await runnable_assistants(request)
    except ForbiddenError:  # who may not search can still run the graphs
        assistants = [await runtime.assistants.get(graph_id) for graph_id in graphs.values()]
    named: dict[str, Assistant] = {}
    for assistant in assistants:
        name = graphs.get(assistant.assistant_id, "")
        if not _VALID_NAME.fullmatch(name):
            digest = hashlib.sha256(assistant.assistant_id.encode()).hexdigest()
            stem = _stem(name or assistant.definition.name) or "assistant"
            name = f"{stem}_{digest[:_HASH_LENGTH]}"
            if name in named or name in runtime.graphs:
                name = f"{stem}_{digest}"[:64]
        named[name] = assistant
    return named


def _cursor_after(last: Assistant) -> str:
    place = f"{last.created_at.isoformat()} {last.assistant_id}"
    return base64.urlsafe_b64encode(place.encode()).decode()


def _place_in(cursor: str) -> tuple[datetime, str]:
    try:
        at, assistant_id = base64.urlsafe_b64decode(cursor).decode().split(" ")
        return datetime.fromisoformat(at).astimezone(UTC), assistant_id
    except (ValueError, OverflowError):
        raise InvalidInputError("cursor: is not one that this server has given") from None


def _stem(name: str) -> str:
    letters = (c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    return re.sub(r"[^A-Za-z0-9-]+", "_", "".join(letters)).lstrip("_-")[:_STEM_LENGTH].rstrip("_")


async def _describe(request: Request, name: str, assistant: Assistant) -> Json:
    definition = assistant.definition
    tool = {"name": name, "title": definition.name}
    try:
        signature = await signature_of(request, assistant)
    except GraphUnavailableError as error:
        return tool | {"description": f"Unavailable. {error}", "inputSchema": {"type": "object"}}
    described = runtime_of(request).graphs.descriptions.get(definition.graph_id)
    usual = f"{'Talk to' if signature.is_chat else 'Run'} the assistant {definition.name}."
    return tool | {
        "description": definition.description or described or usual,
        "inputSchema": signature.input_schema,
        "outputSchema": signature.output_schema,
    }
