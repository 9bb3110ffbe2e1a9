"""An assistant's agent card, in one document for clients of 1.0 and of 0.3."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urljoin

from a2a import types
from a2a.compat.v0_3 import conversions
from a2a.compat.v0_3.types import SecurityScheme
from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from pydantic import ValidationError
from starlette.requests import Request

from deerflow import jsonio
from deerflow.errors import ConfigError, GraphUnavailableError
from deerflow.persistence.assistants import Assistant

from ..assistants import interface_of
from ..auth.credentials import security_of
from ..public_url import public_url
from ..services import runtime_of
from .parts import JSON, TEXT, text_part

_FILES = ["image/*", "audio/*", "video/*", "application/pdf", "text/*"]


async def card_of(request: Request, assistant: Assistant, name: str) -> dict[str, Any]:
    """`name` is what the caller has called the assistant."""
    runtime, definition = runtime_of(request), assistant.definition
    url = urljoin(f"{request.url.scheme}:", f"{public_url(request)}/a2a/{quote(name, safe='')}")
    title = text_part(definition.name or definition.graph_id).text
    description = text_part(definition.description or f"The graph {definition.graph_id}").text
    skill = types.AgentSkill(
        id=assistant.assistant_id, name=title, description=description, tags=[definition.graph_id]
    )
    inputs, outputs = [TEXT, JSON, *_FILES], [TEXT, JSON]
    with suppress(GraphUnavailableError):  # its tasks can still be read
        if not (interface := await interface_of(request, assistant)).is_chat:
            inputs, outputs = [JSON, TEXT], [JSON, TEXT]
            if schema := interface.input_schema:
                skill.description += f"\nIts input is JSON: {jsonio.dumps(schema).decode()}"
    card = types.AgentCard(
        name=title,
        description=description,
        version=str(assistant.version),
        supported_interfaces=[
            types.AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version=version)
            for version in ("1.0", "0.3")
        ],
        capabilities=types.AgentCapabilities(
            streaming=True, push_notifications=not runtime.project.http.disable_webhooks
        ),
        default_input_modes=inputs,
        default_output_modes=outputs,
        skills=[skill],
    )
    if security := security_of(runtime):
        for scheme_name, scheme in security.schemes.items():
            card.security_schemes[scheme_name].CopyFrom(_scheme(scheme_name, scheme))
        paths = security.paths.get("/a2a/{assistant_id}", {})
        required = paths.get("post", paths.get("POST", security.security))
        card.security_requirements.extend(map(conversions.to_core_security_requirement, required))
    return agent_card_to_dict(card)


def _scheme(name: str, scheme: Mapping[str, Any]) -> types.SecurityScheme:
    """A2A 0.3 writes a scheme as OpenAPI does, which needs no scopes of a flow."""
    flows = {kind: {"scopes": {}} | flow for kind, flow in scheme.get("flows", {}).items()}
    try:
        given = SecurityScheme.model_validate({**scheme, "flows": flows} if flows else scheme)
    except ValidationError:
        raise ConfigError(
            f"auth.openapi.securitySchemes.{name} in langgraph.json is no scheme of OpenAPI"
        ) from None
    return conversions.to_core_security_scheme(given)
