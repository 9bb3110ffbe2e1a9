"""A request of AG-UI, and the stream that answers it."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Mapping
from typing import Any, TypeVar

from ag_ui.core import BaseEvent, RunAgentInput, RunErrorEvent
from ag_ui.encoder import EventEncoder
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError

from deerflow import jsonio
from deerflow.errors import DeerflowError
from deerflow.persistence.events import Event
from deerflow.runtime.events import names
from deerflow.runtime.ids import Id
from deerflow.runtime.model import RunError, error_of
from deerflow.runtime.runs.following import Follower

from ..fields import thread_path
from ..services import runtime_of
from ..sse import EVENT_STREAM, LiveResponse, event_stream, heartbeat
from .planning import Properties
from .starting import start
from .translation import Translator
from .view import View, view_of

Model = TypeVar("Model", bound=BaseModel)

_ENCODER = EventEncoder()
_STOPPING = RunError(
    error="ServerStopping",
    message="The server is stopping, and the run goes on. Repeat the request to follow it.",
)
_DELETED = RunError(error="NotFoundError", message="The thread was deleted")


class _Input(RunAgentInput):
    thread_id: Id


async def respond(request: Request, name: str, document: dict[str, Any]) -> Response:
    body = _parsed(_Input, document)
    props = body.forwarded_props if isinstance(body.forwarded_props, dict) else {}
    properties = _parsed(Properties, props, "forwardedProps")
    translator = Translator(body)
    started = await start(request, name, body, properties)
    if isinstance(started, View):
        events = translator.finish({"status": "success", "paused": True}, started)
        frames = _frames(translator.start()) + await asyncio.to_thread(_frames, events)
        return Response(frames, headers={"Cache-Control": "no-store"}, media_type=EVENT_STREAM)
    run = started.run
    return LiveResponse(
        _chunks(request, started, translator),
        lambda left: started.close(cancel=left),  # AG-UI has no other way to stop a run
        headers={"Content-Location": f"{thread_path(run.thread_id)}/runs/{run.run_id}"},
        refusal=lambda error: _frames(
            [RunErrorEvent(message=error["message"], code=error["error"])]
        ),
        heartbeat=heartbeat(runtime_of(request)),
    )


async def _chunks(
    request: Request, follower: Follower, translator: Translator
) -> AsyncGenerator[bytes, None]:
    json = runtime_of(request).events.json
    ending: Mapping[str, Any] | None = None

    async def frame(event: Event) -> bytes:
        nonlocal ending
        if event.name == names.RUN_ENDED:
            ending = jsonio.loads(json(event))
        elif event.name == names.RUN_STARTED or names.is_stream_event(event.name):
            return _frames(translator.translate(event.name, jsonio.loads(json(event))))
        return b""

    first = _frames(translator.start())
    async for chunk in event_stream(follower.batches(), frame, first=first, last=bytes):
        yield chunk
    if ending is None:
        yield _frames(translator.fail(_DELETED if follower.ended else _STOPPING))
        return
    try:
        view = await view_of(request, follower.run.thread_id)
    except DeerflowError as problem:
        yield _frames(translator.fail(follower.error or error_of(problem)))
    else:
        yield await asyncio.to_thread(_frames, translator.finish(ending, view))


def _frames(events: Iterable[BaseEvent]) -> bytes:
    return "".join(map(_ENCODER.encode, events)).encode()


def _parsed(model: type[Model], document: Any, *path: str) -> Model:
    try:
        return model.model_validate(document)
    except ValidationError as error:
        problems = [each | {"loc": ("body", *path, *each["loc"])} for each in error.errors()]
        raise RequestValidationError(problems) from None
