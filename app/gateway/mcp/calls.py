"""A tool call, from its run's first event to its result, with the questions on the way."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

from pydantic import ValidationError

from deerflow import jsonio
from deerflow.errors import DeerflowError, NotFoundError
from deerflow.persistence.events import Event
from deerflow.runtime.events.names import RUN_SKIPPED, RUN_STARTED, THREAD_DELETED
from deerflow.runtime.model import Run
from deerflow.runtime.runs.following import Follower
from deerflow.turns.outcomes import Outcome

from . import results
from .forms import elicitation_of
from .library import Json, call_result, has_handshake
from .places import Place
from .runs import UNANSWERED, Runs
from .signatures import Signature

#: A silent run reports after this long, since clients give up on a call without progress.
_QUIET_SECONDS = 10
_MAX_REPORT_LENGTH = 500


class ServerStoppingError(Exception):
    """The call cannot be seen to its end by this process."""


@dataclass(slots=True)
class Call:
    """Whoever makes it must close it."""

    runs: Runs
    signature: Signature
    follower: Follower
    #: Always that of the last message.
    place: Place
    #: Why the question of a paused run is not to be put to the user again.
    remark: str = ""

    async def messages(self) -> AsyncIterator[Json]:
        """Yield what the client is sent. The response is last, unless the client will come back."""
        try:
            while True:
                if self.place.asked:
                    await self._await_answer()
                async for report in self._progress():
                    yield report
                run, newest = await self.runs.runtime.runs.store.get(None, self.place.run_id)
                if run.status != "success":
                    result = results.failure(self._cause(run))
                    break
                outcome = await self.runs.outcome(run)
                if not (self._asks(outcome) and has_handshake(self.runs.client.version)):
                    result = await asyncio.to_thread(self._result, outcome)
                    break
                self.place.asked, self.place.seq = outcome.interrupts[0].id, newest
                request = elicitation_of(outcome.interrupts[0])
                yield {"jsonrpc": "2.0", "id": self.place.encode(), **request}
        except ServerStoppingError:
            if self.runs.client.resumes:
                return
            result = self.unfinished("The server is stopping, and the run goes on")
        except DeerflowError as error:
            result = results.failure(f"{error}{self._whereabouts}")
        yield response_to(self.runs, result, self._whereabouts)

    @property
    def _whereabouts(self) -> str:
        """The end of a failure's text, which is all that many models see."""
        run = self.follower.run
        return "" if run.stateless else f"\n\n{self.signature.thread_id}: {run.thread_id}"

    def unfinished(self, cause: str) -> Json:
        thread = f'{self.signature.thread_id} "{self.follower.run.thread_id}"'
        return results.failure(f"{cause}. For its result, call this tool with only {thread}.")

    def close(self, *, left: bool) -> None:
        """In a session, a client cancels with a notification, and may come back to a stream."""
        is_own = self.follower.run.run_id in self.runs.started
        self.follower.close(cancel=left and is_own and self.runs.client.session is None)

    async def _progress(self) -> AsyncIterator[Json]:
        place, reports = self.place, self.runs.reports
        loop = asyncio.get_running_loop()
        reported_at = loop.time()

        def notification(message: str) -> Json:
            nonlocal reported_at
            place.progress, reported_at = place.progress + 1, loop.time()
            params = {"progressToken": place.progress_token, "progress": place.progress}
            params["message"] = message[:_MAX_REPORT_LENGTH]
            return {"jsonrpc": "2.0", "method": "notifications/progress", "params": params}

        async for events in self.follower.batches(_QUIET_SECONDS / 2 if reports else None):
            for event in events:
                place.seq = event.seq
                for message in self._reports_of(event) if reports else ():
                    yield notification(message)
            if reports and loop.time() - reported_at > _QUIET_SECONDS:
                yield notification("Still going")
        self.follower.close()
        if not self.follower.ended:
            raise ServerStoppingError

    def _reports_of(self, event: Event) -> Iterator[str]:
        if event.name == RUN_STARTED:
            yield f"Started on thread {self.follower.run.thread_id}"
        elif event.name in ("updates", "custom"):
            data = self.runs.runtime.events.json(event)
            match event.name, jsonio.loads(data):
                case "updates", dict(nodes):
                    yield from (f"Finished {node}" for node in nodes if not node.startswith("__"))
                case "custom", str(message) | {"message": str(message)}:
                    yield message
                case "custom", _:
                    yield data.decode()

    async def _await_answer(self) -> None:
        """Wait until the paused run's thread goes on, and follow that. The answer comes in a
        request of its own, which any process may get."""
        self.follower.close()
        runtime, run = self.runs.runtime, self.follower.run
        with runtime.runs.log.subscribe(run.thread_id) as subscription:
            subscription.eager, subscription.thread_key = False, run.thread_key
            _, newest = await runtime.runs.store.get(run.thread_id, run.run_id)
            subscription.seek(min(self.place.seq, newest), newest)
            async for events in subscription.batches():
                for event in events:
                    if event.name == THREAD_DELETED:
                        raise NotFoundError("Thread", run.thread_id)
                    if event.name == UNANSWERED:
                        data = jsonio.loads(runtime.events.json(event))
                        if data["run_id"] == run.run_id:
                            self.remark = data["remark"]
                            return await self._follow(run)
                    elif event.name in (RUN_STARTED, RUN_SKIPPED) and event.run_id != run.run_id:
                        self.place.seq = 0
                        return await self._follow(await self.runs.find(str(event.run_id)))
        raise ServerStoppingError

    async def _follow(self, run: Run) -> None:
        self.follower = await self.runs.join(run, self.place.seq)
        self.place.run_id, self.place.asked = run.run_id, None

    def _asks(self, outcome: Outcome) -> bool:
        return bool(outcome.interrupts) and self.runs.client.elicits and not self.remark

    def _result(self, outcome: Outcome) -> Json:
        thread_id = self.follower.run.thread_id
        if self._asks(outcome):
            return {
                "resultType": "input_required",
                "inputRequests": {each.id: elicitation_of(each) for each in outcome.interrupts},
                "requestState": Place(run_id=self.place.run_id).encode(),
            }
        if outcome.is_paused:
            return results.paused(self.signature, thread_id, outcome, self.remark)
        return results.finished(self.signature, thread_id, outcome, self.runs.client.version)

    def _cause(self, run: Run) -> str:
        if run.error:
            cause = f"{run.error['error']}: {run.error['message']}"
        else:
            cause = f"The run was cancelled: {run.cancel['reason'] if run.cancel else run.status}"
        return cause + self._whereabouts


def response_to(runs: Runs, result: Json, whereabouts: str = "") -> Json:
    try:
        checked = call_result(result, runs.client.version)
    except ValidationError as error:  # a reply's blocks are whatever its graph has made them
        cause = f"The run has ended, and MCP cannot carry its result: {error}{whereabouts}"
        checked = call_result(results.failure(cause), runs.client.version)
    return {"jsonrpc": "2.0", "id": runs.request_id, "result": checked}
