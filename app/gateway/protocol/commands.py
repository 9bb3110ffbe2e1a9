"""The commands of the thread protocol, on either transport."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from fastapi.exceptions import RequestValidationError
from pydantic import Field, StrictInt, ValidationError, model_validator
from starlette.requests import HTTPConnection

from deerflow import errors
from deerflow.runtime.checkpoint_state import thread_config
from deerflow.runtime.ids import Id
from deerflow.runtime.options import Fields
from deerflow.turns.approvals import answerable

from ..errors import detail_of
from ..run_requests import CreateRun, run_request
from ..services import runtime_of
from .channels import ChannelReader

Params = dict[str, Any]
#: Returns the `result` of an answer, and perhaps its `meta`.
Handler = Callable[[Params], Awaitable[dict[str, Any]]]


class CommandError(errors.DeerflowError):
    """A refusal for which the protocol has a code."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Command(Fields):
    id: StrictInt = Field(ge=0, le=2**53)
    method: str
    params: Params = {}


class Answer(Fields):
    interrupt_id: str
    response: Any = None


class Answers(Fields):
    responses: list[Answer] = Field(min_length=1)
    update: Any = None
    goto: Any = None

    @model_validator(mode="after")
    def _each_once(self) -> Self:
        if len({answer.interrupt_id for answer in self.responses}) < len(self.responses):
            raise ValueError("an interrupt is answered twice")
        return self


class TreeRequest(Fields):
    run_id: Id | None = None


@dataclass(frozen=True, slots=True)
class Commands:
    connection: HTTPConnection
    thread_id: str

    @property
    def handlers(self) -> dict[str, Handler]:
        return {"run.start": self.start, "input.respond": self.respond, "agent.getTree": self.tree}

    async def start(self, params: Params) -> dict[str, Any]:
        """Start a run. On an interrupted thread too, `input` is new input and never an answer."""
        defaults = {"if_not_exists": "create"}
        strategy = params.get("multitask_strategy") or params.get("multitaskStrategy")
        fixed = {"stream_protocol": True, "stream_resumable": True, "multitask_strategy": strategy}
        body = CreateRun.model_validate(defaults | params | fixed)
        launcher = runtime_of(self.connection).launcher
        prepared = await launcher.prepare(await run_request(self.connection, self.thread_id, body))
        admission = await launcher.launch(prepared)
        meta = {"applied_through_seq": admission.after_seq}
        return {"result": {"run_id": prepared.run.run_id}, "meta": meta}

    async def respond(self, params: Params) -> dict[str, Any]:
        if "responses" not in params:
            params = params | {"responses": [Answer.model_validate(params)]}
        answers = Answers.model_validate(params)
        assistant_id, waiting = await self._open_interrupts()
        resume = {answer.interrupt_id: answer.response for answer in answers.responses}
        if stale := resume.keys() - waiting:
            raise CommandError(
                "no_such_interrupt",
                f"Interrupt {min(stale)} of thread {self.thread_id} is unknown, or is answered",
            )
        command = {"resume": resume, "update": answers.update, "goto": answers.goto}
        # The run checks again, in case another one gets to the thread first.
        fixed = {"command": command, "strict_resume": True, "if_not_exists": "reject"}
        return await self.start({"assistant_id": assistant_id} | params | fixed)

    async def tree(self, params: Params) -> dict[str, Any]:
        run_id = TreeRequest.model_validate(params).run_id
        await runtime_of(self.connection).threads.gate(self.thread_id)
        reader = ChannelReader(runtime_of(self.connection).runs, self.thread_id)
        try:
            return {"result": {"tree": await reader.tree(run_id)}}
        except errors.NotFoundError as error:
            raise CommandError("no_such_run", str(error)) from None

    async def _open_interrupts(self) -> tuple[str | None, set[str]]:
        """Return the thread's assistant, and the interrupts that no run is about to answer."""
        runtime = runtime_of(self.connection)
        if (thread := await runtime.threads.find(self.thread_id)) is None:
            return None, set()
        taken: set[str] = set()
        for status in ("pending", "running") if thread.record["status"] == "busy" else ():
            for run in await runtime.runs.store.page(self.thread_id, limit=None, status=status):
                taken.update(run.options.command.answered_ids if run.options.command else ())
        reader = await runtime.threads.reader(thread)
        state = await reader.aget(thread_config(self.thread_id))
        asked = await answerable(reader, state, runtime.runs.store)
        return thread.assistant_name, {interrupt.id for interrupt in asked} - taken


async def execute(document: Any, handlers: Mapping[str, Handler]) -> dict[str, Any]:
    """Carry out a command, and return its answer. Raises what `refusal` renders."""
    try:
        command = Command.model_validate(document)
        if command.method not in handlers:
            raise CommandError(
                "unknown_command",
                f"method: must be one of {', '.join(handlers)}, not {command.method!r}",
            )
        answer = await handlers[command.method](command.params)
    except ValidationError as error:
        problems = [{**problem, "loc": ("body", *problem["loc"])} for problem in error.errors()]
        raise errors.InvalidInputError(detail_of(RequestValidationError(problems))) from None
    return {"type": "success", "id": command.id, **answer}


def refusal(document: Any, error: Exception) -> dict[str, Any]:
    code = "unknown_error"
    if isinstance(error, CommandError):
        code = error.code
    elif isinstance(error, errors.ForbiddenError | errors.UnauthenticatedError):
        code = "permission_denied"
    elif isinstance(
        error, errors.InvalidInputError | errors.NotFoundError | errors.ImpossibleRequestError
    ):
        code = "invalid_argument"
    given = document.get("id") if isinstance(document, dict) else None
    command_id = given if type(given) is int else None
    return {"type": "error", "id": command_id, "error": code, "message": str(error)}
