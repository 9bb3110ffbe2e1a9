"""The methods of A2A, for one request to one assistant."""

import asyncio
import base64
from collections.abc import AsyncGenerator, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from typing import Any

import structlog
from a2a import types
from a2a.server.context import ServerCallContext as Context
from a2a.server.request_handlers.request_handler import RequestHandler
from a2a.utils import errors as a2a_errors
from a2a.utils.task import validate_history_length, validate_page_size
from starlette.requests import Request

from deerflow.errors import DeerflowError, InvalidInputError, NotFoundError
from deerflow.persistence.assistants import Assistant
from deerflow.persistence.tasks import TaskQuery, TaskRow
from deerflow.persistence.thread_meta.base import ThreadQuery

from ..auth.rules import access_of, check_cancel, narrowed
from ..errors import status_of
from ..middleware.request_log import log_fields
from ..services import runtime_of
from . import push, streaming, views
from .sending import send
from .streaming import Update

logger = structlog.get_logger(__name__)

_PAGE_SIZE = 50
_STATE_NAMES = {number: name for name, number in views.STATES.items()}
_ERRORS: dict[int, type[a2a_errors.A2AError]] = {
    400: a2a_errors.InvalidParamsError,
    404: a2a_errors.InvalidParamsError,
    409: a2a_errors.UnsupportedOperationError,
    413: a2a_errors.InvalidParamsError,
    422: a2a_errors.InvalidParamsError,
}


class Handler(RequestHandler):
    def __init__(self, request: Request, assistant: Assistant, version: str) -> None:
        self._request, self._assistant, self._version = request, assistant, version
        self._runtime = runtime_of(request)
        #: What has to be closed when the response ends.
        self.resources = ExitStack()
        #: Set once all that is left is to wait for a run.
        self.is_waiting = asyncio.Event()
        #: The error of ours that the answer tells of, if any.
        self.refusal: DeerflowError | None = None

    async def on_message_send(
        self, params: types.SendMessageRequest, context: Context
    ) -> types.Task:
        with self._answering(params):
            waits = not params.configuration.return_immediately
            if waits:
                self._count_stream()
            task = await self._send(params, only_waits=waits)
            if waits and task.is_live:
                self.is_waiting.set()
                task = await streaming.at_rest(self._runtime, task, self.resources)
            return await views.task_of(self._runtime, task, _history(params.configuration))

    async def on_message_send_stream(
        self, params: types.SendMessageRequest, context: Context
    ) -> AsyncGenerator[Update]:
        with self._answering(params):
            self._count_stream()
            task = await self._send(params, only_waits=False)
            yield await views.task_of(self._runtime, task, _history(params.configuration))
            if task.is_live:
                async for update in streaming.updates(self._runtime, task, self.resources):
                    yield update

    async def on_subscribe_to_task(
        self, params: types.SubscribeToTaskRequest, context: Context
    ) -> AsyncGenerator[Update]:
        with self._answering(params):
            self._count_stream()
            if (task := await self._task(params.id)).has_ended:
                raise a2a_errors.UnsupportedOperationError(
                    f"Task {task.task_id} is {task.state}, so nothing more will happen. Get it."
                )
            yield await views.task_of(self._runtime, task)
            async for update in streaming.updates(self._runtime, task, self.resources):
                yield update

    async def on_get_task(self, params: types.GetTaskRequest, context: Context) -> types.Task:
        with self._answering(params):
            history = _history(params)
            return await views.task_of(self._runtime, await self._task(params.id), history)

    async def on_list_tasks(
        self, params: types.ListTasksRequest, context: Context
    ) -> types.ListTasksResponse:
        with self._answering(params):
            history, query = _history(params), await self._query(params)
            found, total = await self._runtime.tasks.page(query)
            page, artifacts = found[: query.limit], params.include_artifacts
            return types.ListTasksResponse(
                tasks=[
                    await views.listed_task_of(self._runtime, task, history, artifacts=artifacts)
                    for task in page
                ],
                next_page_token=_page_token(page[-1]) if len(found) > len(page) else "",
                page_size=query.limit,
                total_size=total,
            )

    async def on_cancel_task(self, params: types.CancelTaskRequest, context: Context) -> types.Task:
        with self._answering(params):
            task = await self._task(params.id)
            await check_cancel(self._request, task.thread_id)
            if not task.has_ended:
                task = await self._runtime.tasks.cancel(task, "Cancelled by a client")
                if task.state == "canceled" or not task.has_ended:
                    return await views.task_of(self._runtime, task)
            raise a2a_errors.TaskNotCancelableError(f"Task {task.task_id} is {task.state} already")

    async def on_create_task_push_notification_config(
        self, params: types.TaskPushNotificationConfig, context: Context
    ) -> types.TaskPushNotificationConfig:
        with self._answering(params):
            task = await self._task_for_push(params.task_id)
            target = await push.target_of(self._runtime, params, self._version)
            await self._runtime.tasks.add_push(task, target)
            return push.config_of(task.task_id, target)

    async def on_get_task_push_notification_config(
        self, params: types.GetTaskPushNotificationConfigRequest, context: Context
    ) -> types.TaskPushNotificationConfig:
        with self._answering(params):
            task = await self._task_for_push(params.task_id)
            for target in task.push:
                if target["id"] == push.stored_id(task.task_id, params.id):
                    return push.config_of(task.task_id, target)
            raise a2a_errors.TaskNotFoundError(f"Push notification config {params.id} not found")

    async def on_list_task_push_notification_configs(
        self, params: types.ListTaskPushNotificationConfigsRequest, context: Context
    ) -> types.ListTaskPushNotificationConfigsResponse:
        with self._answering(params):
            task = await self._task_for_push(params.task_id)
            if params.page_size < 0 or params.page_token not in ("", *"0123456789"):
                raise InvalidInputError("pageSize or pageToken: is not valid")
            start = int(params.page_token or 0)
            end = start + (params.page_size or len(task.push))
            return types.ListTaskPushNotificationConfigsResponse(
                configs=[push.config_of(task.task_id, target) for target in task.push[start:end]],
                next_page_token=str(end) if end < len(task.push) else "",
            )

    async def on_delete_task_push_notification_config(
        self, params: types.DeleteTaskPushNotificationConfigRequest, context: Context
    ) -> None:
        with self._answering(params):
            task = await self._task_for_push(params.task_id)
            await self._runtime.tasks.remove_push(task, push.stored_id(task.task_id, params.id))

    async def on_get_extended_agent_card(
        self, params: types.GetExtendedAgentCardRequest, context: Context
    ) -> types.AgentCard:
        raise a2a_errors.UnsupportedOperationError("This agent has one card, and no extended one")

    @contextmanager
    def _answering(self, params: Any) -> Iterator[None]:
        """Turn our errors into A2A's."""
        if params.tenant:
            raise a2a_errors.InvalidParamsError("tenant: this server has none. Leave it out.")
        try:
            yield
        except a2a_errors.A2AError:
            raise
        except DeerflowError as error:
            self.refusal, status = error, status_of(error)
            if status >= 500:
                logger.error("request failed", **log_fields(self._request.scope), cause=error)
            kind = _ERRORS.get(status, a2a_errors.InternalError)
            raise kind(str(error), {"status": str(status)}) from None
        except Exception:
            logger.exception("request failed", **log_fields(self._request.scope))
            raise a2a_errors.InternalError("Internal Server Error") from None

    def _count_stream(self) -> None:
        self.resources.callback(self._runtime.streams.take())

    async def _send(self, params: types.SendMessageRequest, *, only_waits: bool) -> TaskRow:
        task_id, settings, target = params.message.task_id, params.configuration, None
        validate_history_length(settings)
        waiting = await self._task(task_id) if task_id else None
        if settings.HasField("task_push_notification_config"):
            config = settings.task_push_notification_config
            target = await push.target_of(self._runtime, config, self._version)
        return await send(
            self._request, self._assistant, params, waiting, target, only_waits=only_waits
        )

    async def _task(self, task_id: str) -> TaskRow:
        """Another user's task, or another agent's, is not found."""
        if not task_id:
            raise InvalidInputError("The id of a task is required")
        try:
            task = await self._runtime.tasks.get(task_id)
            if access := access_of(self._request):
                await access.thread(task.thread_id, "read")
        except NotFoundError:
            pass
        else:
            if task.assistant_id == self._assistant.assistant_id:
                return task
        raise a2a_errors.TaskNotFoundError(f"Task {task_id} not found")

    async def _task_for_push(self, task_id: str) -> TaskRow:
        """Even to read a config takes the right to change the thread, since it has a token."""
        push.require_push(self._runtime)
        task = await self._task(task_id)
        if access := access_of(self._request):
            await access.thread(task.thread_id, "update", metadata={})
        return task

    async def _query(self, params: types.ListTasksRequest) -> TaskQuery:
        size = params.page_size if params.HasField("page_size") else _PAGE_SIZE
        validate_page_size(size)
        if not params.context_id.isprintable():
            raise InvalidInputError("contextId: is not the id of a context")
        threads = ThreadQuery(ids=[params.context_id] if params.context_id else None, limit=size)
        query = TaskQuery(
            self._assistant.assistant_id, await narrowed(self._request, threads), size
        )
        if params.status:
            if params.status not in types.TaskState.values():
                raise InvalidInputError("status: is not a state of a task")
            query.state = _STATE_NAMES.get(params.status, "none that this server has")
        if params.HasField("status_timestamp_after"):
            query.since = params.status_timestamp_after.ToDatetime(UTC)
        query.after = _position(params.page_token) if params.page_token else None
        return query


def _history(params: Any) -> int | None:
    validate_history_length(params)
    return int(params.history_length) if params.HasField("history_length") else None


def _page_token(last: TaskRow) -> str:
    return base64.urlsafe_b64encode(
        f"{last.updated_at.isoformat()} {last.task_id}".encode()
    ).decode()


def _position(token: str) -> tuple[datetime, str]:
    try:
        at, task_id = base64.urlsafe_b64decode(token).decode().split(" ")
        if task_id.isprintable():
            return datetime.fromisoformat(at).astimezone(UTC), task_id
    except (ValueError, OverflowError):
        pass
    raise InvalidInputError("pageToken: is not one that this server has given")
