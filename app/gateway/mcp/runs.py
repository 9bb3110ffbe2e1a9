"""The runs behind tool calls: starting, resuming, finding and reading them as the caller."""

from dataclasses import dataclass, field, replace
from typing import Any

from langgraph.types import Interrupt
from starlette.requests import Request

from deerflow import jsonio
from deerflow.errors import ConflictError, NotFoundError, ThreadBusyError
from deerflow.persistence.assistants import Assistant
from deerflow.persistence.events import Event
from deerflow.persistence.idempotency import IdempotencyKey
from deerflow.runtime.assembly import Runtime
from deerflow.runtime.auth.policy import as_uuid
from deerflow.runtime.checkpoint_state import thread_config
from deerflow.runtime.model import Run
from deerflow.runtime.runs.following import Follower
from deerflow.turns.approvals import answerable
from deerflow.turns.interrupts import resume_for
from deerflow.turns.outcomes import Outcome, outcome_at, outcome_of, reader_of

from ..auth.rules import access_of, check_cancel, is_allowed
from ..prompts import continuation, start_unless_changed
from ..run_requests import CreateRun, by_client, run_request
from ..services import runtime_of
from .clients import Client
from .forms import answer_in
from .library import Json
from .signatures import Arguments

#: `{run_id, remark}`: the elicitation about this run has ended without an answer.
UNANSWERED = "elicitation.unanswered"
_UNANSWERED_SECONDS = 3600


@dataclass(frozen=True, slots=True)
class Runs:
    """The runs of one tool call."""

    request: Request
    client: Client
    request_id: str | int
    #: Whether its client wants to hear of their progress.
    reports: bool = False
    #: The ids of those that this request has started. Any other it only has the right to read.
    started: set[str] = field(default_factory=set)

    @property
    def runtime(self) -> Runtime:
        return runtime_of(self.request)

    async def begin(self, assistant: Assistant, given: Arguments, *, is_chat: bool) -> Follower:
        """Follow the run that the arguments ask for. A thread alone stands for its latest."""
        assistant_id, thread_id = assistant.assistant_id, given.thread_id
        if thread_id is None:
            return await self._start(assistant_id, None, keep=is_chat, input=given.input)
        if given.input is not None:
            if not await self._is_listed(thread_id):
                raise NotFoundError("Thread", thread_id)
            run_input, seq = given.input, None
            if is_chat:
                run_input, seq = await continuation(
                    self.request, assistant, thread_id, run_input, queues=False
                )
            return await self._start(assistant_id, thread_id, seq=seq, input=run_input)
        if not (run := await self._latest(thread_id)):
            raise NotFoundError("Thread", thread_id)
        if run.graph_id != assistant.definition.graph_id:
            raise ConflictError(f"Thread {thread_id} was last run by the graph {run.graph_id}")
        if given.resume is None:
            return await self.join(run)
        if run.is_live:
            raise ThreadBusyError(thread_id)
        asked, has_next = await self._answerable(thread_id)
        if has_next and not asked:
            if given.resume is not True and given.resume != "true":
                raise ConflictError("No question is waiting. To go on, resume with true.")
            return await self._start(assistant_id, thread_id)
        resume = resume_for(asked, given.resume)
        return await self._start(assistant_id, thread_id, command={"resume": resume})

    async def questions(self, run: Run) -> dict[str, Interrupt]:
        """Return the interrupts with which `run` has paused, unless its thread has gone on."""
        latest = await self._latest(run.thread_id)
        if not (latest and latest.run_id == run.run_id):
            return {}
        waiting = await outcome_at(self.runtime.threads, run.thread_id, None)
        return {each.id: each for each in waiting.interrupts}

    async def answer(
        self, run: Run, waiting: dict[str, Interrupt], forms: dict[str, Json]
    ) -> Follower:
        """Resume `run` with the filled forms of its `questions`. Sent twice, they count once."""
        key = IdempotencyKey.of(run.run_id, ["mcp", self.client.user, forms], None)
        store = self.runtime.runs.store
        if not forms.keys() <= waiting.keys():
            if made := await store.database.alookup(key.run_made):
                return await self.join(await self.find(made))
            raise ConflictError("This question has been answered already")
        resume = {name: answer_in(waiting[name], form) for name, form in forms.items()}
        return await self._start(run.assistant_id, run.thread_id, key, command={"resume": resume})

    async def leave_unanswered(self, run: Run, remark: str) -> None:
        """Tell the stream that waits for the answer, in whichever process it is."""
        data = jsonio.dumps({"run_id": run.run_id, "remark": remark})
        event = Event(UNANSWERED, [data], keep=_UNANSWERED_SECONDS)
        await check_cancel(self.request, run.thread_id)
        await self.runtime.runs.store.announce(run.thread_id, event)

    async def cancel(self) -> None:
        runs = self.runtime.runs
        alias = self.client.alias(self.request_id)
        if alias and (run_id := await runs.store.database.awrite(alias.run_to_cancel)):
            run, _ = await runs.store.get(None, run_id)
            await check_cancel(self.request, run.thread_id)
            cancel = by_client(self.request, "interrupt")
            was_live = await runs.cancel(run.thread_id, cancel, run_ids=[run_id])
            if self.client.elicits and not was_live:
                await self.leave_unanswered(run, "The call was cancelled.")

    async def find(self, run_id: str) -> Run:
        run, _ = await self.runtime.runs.store.get(None, run_id)
        access = access_of(self.request)
        if access and not await is_allowed(
            access.thread(run.thread_id, "read", run_id=as_uuid(run_id))
        ):
            raise NotFoundError("Run", run_id)
        return run

    async def join(self, run: Run, after: int = 0) -> Follower:
        return await Follower.join(
            self.runtime.runs, run.thread_id, run.run_id, str(after), streams=self.reports
        )

    async def outcome(self, run: Run) -> Outcome:
        return await outcome_of(self.runtime.threads, run.thread_id, run.run_id)

    async def _start(
        self,
        assistant_id: str,
        thread_id: str | None,
        key: IdempotencyKey | None = None,
        *,
        keep: bool = False,
        seq: int | None = None,
        **options: Any,
    ) -> Follower:
        body = CreateRun(
            assistant_id=assistant_id,
            multitask_strategy="reject",
            on_completion="keep" if keep else "delete",
            stream_mode=["updates", "custom"],
            **options,
        )
        asked = await run_request(self.request, thread_id, body, with_key=False)
        asked = replace(asked, keep_pause=True, key=key, alias=self.client.alias(self.request_id))
        follower = await start_unless_changed(self.runtime, asked, seq, streams=self.reports)
        self.started.add(follower.run.run_id)
        return follower

    async def _latest(self, thread_id: str) -> Run | None:
        if access := access_of(self.request):
            await access.thread(thread_id, "read")
        return next(iter(await self.runtime.runs.store.page(thread_id, limit=1)), None)

    async def _is_listed(self, thread_id: str) -> bool:
        record = await self.runtime.thread_store.get(thread_id)
        return record is None or record.get("listed", True)

    async def _answerable(self, thread_id: str) -> tuple[tuple[Interrupt, ...], bool]:
        """Return the questions that take an answer, and whether any node has yet to run."""
        reader = await reader_of(self.runtime.threads, thread_id)
        state = await reader.aget(thread_config(thread_id))
        return await answerable(reader, state, self.runtime.runs.store), bool(state.next)
