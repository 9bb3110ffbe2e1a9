"""A conversation under `/api/threads/{id}`, for any graph that has `messages`."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any

from fastapi import Query, Request, Response
from pydantic import BaseModel, Field

from deerflow.errors import ConflictError, ImpossibleRequestError, ThreadBusyError
from deerflow.runtime.checkpoint_state.channels import Graph
from deerflow.runtime.ids import Id, Name
from deerflow.runtime.options import Fields
from deerflow.runtime.threads import Thread
from deerflow.turns import branching, messages, titles
from deerflow.turns.closing import require_messages
from deerflow.turns.export import export_markdown
from deerflow.turns.notes import add_note
from deerflow.turns.prompting import Plan, plan_retry, plan_turn, prompt_of, unchanged_since
from deerflow.turns.reading import MessageReader
from deerflow.turns.transcript import Transcript

from ..auth.rules import access_of, checked_patch, checks_itself, reads_thread
from ..fields import AS_A_PAGE, Limit
from ..responses import DEGRADED, json_response
from ..routing import make_router
from ..run_requests import StartRun, assistant_of, gateway_run_headers, gateway_run_request
from ..services import runtime_of, thread_service, titles_of

router = make_router("Turns", "/api/threads/{thread_id}")

_PAGE = 200

Planner = Callable[[MessageReader, Graph | None], Awaitable[Plan | None]]
#: It takes any value, since one that is no string is a 400 here, and not a 422.
Text = Annotated[Any, Field(json_schema_extra={"type": "string"})]


class Say(BaseModel):
    text: Text = None

    def checked(self) -> str:
        if not isinstance(self.text, str) or not self.text.strip():
            raise ImpossibleRequestError("text: must be a string that is not empty")
        return self.text


class Prompt(Say):
    stream_subgraphs: bool = False


class StartTurn(Prompt):
    assistant_id: Name | None = None


class Retry(Prompt):
    prompt_id: str | None = Field(None, description="Refuse unless this is the last prompt.")


class Rename(BaseModel):
    title: Text = None


class MakeBranch(Fields):
    message_id: Name = Field(min_length=1)
    message_ids: Annotated[list[Name], AS_A_PAGE] = []
    title: str | None = Field(None, max_length=256)


@router.post("/turns", status_code=202)
@checks_itself
async def start_turn(request: Request, thread_id: Id, body: StartTurn) -> Response:
    """Say something to the thread's assistant."""
    await _check_read(request, thread_id)
    planner = partial(plan_turn, text=body.checked())
    return await _start(request, thread_id, planner, body, body.assistant_id)


@router.post("/retry", status_code=202)
@checks_itself
async def retry_turn(request: Request, thread_id: Id, body: Retry) -> Response:
    """Run the last prompt again, or `text` in its place, as a fork."""
    await _check_read(request, thread_id)
    text = body.checked() if "text" in body.model_fields_set else None
    return await _start(request, thread_id, partial(plan_retry, text=text), body)


@router.post("/notes")
async def post_note(request: Request, thread_id: Id, body: Say) -> Response:
    """Add a note that the model sees, and that is no prompt."""
    threads, note = thread_service(request), messages.note(body.checked())
    await add_note(threads, await threads.get(thread_id), note)
    return json_response({"id": note.id, "text": body.text})


@router.get("/transcript")
async def get_transcript(
    request: Request,
    thread_id: Id,
    limit: Annotated[Limit | None, Query(description=f"Default: {_PAGE}.")] = None,
    before: Annotated[str, Query(description="A row's `id`, or a page's `before`.")] = "",
    markers: Annotated[bool, Query(description="Whether to show compaction markers.")] = False,
    blocks: Annotated[bool, Query(description="Whether to add reasoning and media.")] = False,
) -> Response:
    """Return the newest rows of the whole conversation, oldest first."""
    transcript = await _transcript(request, thread_id, markers=markers, blocks=blocks)
    limit = limit or min(_PAGE, runtime_of(request).config.server.max_page_size)
    page = await transcript.page(limit, before or None)
    payload = {"messages": page.rows} | ({"before": page.before} if page.before else {})
    return json_response(payload, headers=DEGRADED if transcript.reader.has_degraded else None)


@router.get("/export")
async def export_thread(request: Request, thread_id: Id) -> Response:
    """Return the current branch as Markdown."""
    transcript = await _transcript(request, thread_id)
    title = await titles_of(request).of(transcript.reader.threads, transcript.reader.thread)
    text = await export_markdown(transcript, " ".join(str(title).split()) or "Untitled")
    headers = {"X-Content-Type-Options": "nosniff"}
    return Response(text.encode(errors="replace"), 200, headers, "text/markdown")


@router.post("/rename")
@checks_itself
async def rename_thread(request: Request, thread_id: Id, body: Rename) -> Response:
    """Set the title. An empty one stands for the first prompt."""
    if not isinstance(body.title, str):
        raise ImpossibleRequestError("title: must be a string. An empty one is the first prompt.")
    title, threads = titles.shortened(body.title), thread_service(request)
    patch = await checked_patch(request, thread_id, {titles.TITLE_KEY: title})
    thread = await threads.get(thread_id)
    if not thread.has_row:
        thread = await threads.update(thread_id, {})
    if not (shown := patch.get(titles.TITLE_KEY)):
        await _check_read(request, thread_id)
        shown = await titles_of(request).from_first_prompt(threads, thread.record)
    await titles.rename(runtime_of(request).events, thread_id, patch, shown)
    return json_response({"title": shown})


@router.post("/branches")
@reads_thread
async def branch_thread(request: Request, thread_id: Id, body: MakeBranch) -> Response:
    """Make a new thread that ends with an answer of this one."""
    threads, access = thread_service(request), access_of(request)
    branch = await branching.branch(
        MessageReader(threads, await threads.get(thread_id)),
        body.message_id,
        body.message_ids,
        " ".join((body.title or "").split()),
        access.new_thread if access else None,
    )
    return json_response(
        {
            "thread_id": branch.thread_id,
            "parent_thread_id": thread_id,
            "parent_checkpoint_id": branch.parent_checkpoint_id,
            "branched_from_message_id": body.message_id,
            "workspace_clone_mode": "in_state",
            "history_seed_mode": "seeded",
        }
    )


async def _start(
    request: Request,
    thread_id: str,
    planner: Planner,
    asked: Prompt,
    assistant_id: str | None = None,
) -> Response:
    """A retry gets the settings of the thread's last run."""
    as_before = isinstance(asked, Retry)
    runtime, threads = runtime_of(request), thread_service(request)
    seq = await runtime.events.last_seq(thread_id)
    thread = await threads.get(thread_id)
    reader, graph = MessageReader(threads, thread), None
    if not as_before or await reader.last_prompt():
        assistant_id = assistant_id or await assistant_of(runtime, thread_id)
        graph = await _graph_of(request, thread, assistant_id)
    if (plan := await planner(reader, graph)) is None:
        if thread.record["status"] == "busy":
            raise ThreadBusyError(thread_id)
        raise ConflictError(f"Thread {thread_id} has no prompt, so there is nothing to retry")
    settings = thread.record.get("settings", {}) if as_before else {}
    options = {
        "assistant_id": assistant_id,
        "input": plan.input,
        "checkpoint_id": plan.checkpoint_id,
        "stream_mode": ["messages-tuple", "custom"],
        "stream_subgraphs": asked.stream_subgraphs,
        "keep_stopped_turn": True,
    }
    body = StartRun.model_validate(settings | options)
    prepared = await runtime.launcher.prepare(await gateway_run_request(request, thread_id, body))
    if plan.depends_on_state:
        prepared.check = unchanged_since(seq, prepared.check)
    if isinstance(asked, Retry) and asked.prompt_id not in (None, plan.replaces):
        prepared.objection = ConflictError(
            "The thread has moved on, and this is no longer the last prompt. Nothing was replaced."
        )
    admission = await runtime.launcher.launch(prepared)
    text = prompt_of(prepared.run.options.input) if admission.is_repeat else plan.text
    payload = {"run_id": prepared.run.run_id, "text": text}
    return json_response(payload, 202, gateway_run_headers(prepared.run))


async def _graph_of(request: Request, thread: Thread, assistant_id: str) -> Graph | None:
    """Return the assistant's graph as it is built for reads, unless that fails."""
    if assistant_id not in (thread.record["assistant_id"], thread.record.get("graph_id")):
        thread = thread.read_by(assistant_id)
    accessor = await thread_service(request).reader(thread)
    if not accessor.has_graph:
        return None
    require_messages(accessor.graph, thread.graph_name)
    return accessor.graph


async def _transcript(request: Request, thread_id: str, **shown: bool) -> Transcript:
    threads = thread_service(request)
    reader = MessageReader(threads, await threads.get(thread_id))
    return Transcript(reader, runtime_of(request).database, **shown)


async def _check_read(request: Request, thread_id: str) -> None:
    if access := access_of(request):
        await access.thread(thread_id, "read")
