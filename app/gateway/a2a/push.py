"""Push notifications. They are delivered as webhooks are, under the same rules for addresses."""

import re

from a2a.compat.v0_3.conversions import to_compat_task
from a2a.types import AuthenticationInfo, StreamResponse, TaskPushNotificationConfig
from a2a.utils.errors import PushNotificationNotSupportedError
from google.protobuf.json_format import MessageToDict

from deerflow import jsonio
from deerflow.errors import InvalidInputError
from deerflow.persistence.deliveries import Push
from deerflow.persistence.tasks import PushTarget
from deerflow.runtime.assembly import Runtime

from .views import task_of

#: The id of a config that was given none, until its task's id is known to stand for it.
_DEFAULT_ID = ""
_TOKEN, _AUTHORIZATION = "X-A2A-Notification-Token", "Authorization"
_HEADER_VALUE = re.compile(r"[!-~]([ -~]{0,8190}[!-~])?")


def require_push(runtime: Runtime) -> None:
    if runtime.project.http.disable_webhooks:
        raise PushNotificationNotSupportedError(
            "Push notifications are turned off, by http.disable_webhooks in langgraph.json"
        )


async def target_of(
    runtime: Runtime, config: TaskPushNotificationConfig, version: str
) -> PushTarget:
    require_push(runtime)
    if not config.url:
        raise InvalidInputError("url: a push notification config needs one")
    await runtime.webhooks.check(config.url)
    scheme, credentials = config.authentication.scheme, config.authentication.credentials
    if bool(scheme) != bool(credentials) or " " in scheme:
        raise InvalidInputError("authentication: give a scheme, such as Bearer, and credentials")
    given = {_TOKEN: config.token, _AUTHORIZATION: scheme and f"{scheme} {credentials}"}
    headers = {name: value for name, value in given.items() if value}
    if not all(map(_HEADER_VALUE.fullmatch, headers.values())):
        raise InvalidInputError("token and credentials: must be ASCII that fits in a header")
    if len(config.id) > 255:
        raise InvalidInputError("id: must be at most 255 characters")
    target_id = stored_id(config.task_id, config.id)
    return PushTarget(id=target_id, url=config.url, headers=headers, version=version)


def stored_id(task_id: str, config_id: str) -> str:
    return _DEFAULT_ID if config_id == task_id else config_id


def config_of(task_id: str, target: PushTarget) -> TaskPushNotificationConfig:
    """Credentials are not shown again."""
    scheme = target["headers"].get(_AUTHORIZATION, "").partition(" ")[0]
    return TaskPushNotificationConfig(
        id=target["id"] or task_id,
        task_id=task_id,
        url=target["url"],
        token=target["headers"].get(_TOKEN),
        authentication=AuthenticationInfo(scheme=scheme) if scheme else None,
    )


async def body_of(runtime: Runtime, push: Push) -> bytes:
    """Tell how the task is now, so that an attempt that comes late undoes nothing."""
    task = await task_of(runtime, await runtime.tasks.get(push["task_id"]), 0)
    if push["target"]["version"] == "0.3":
        return to_compat_task(task).model_dump_json(by_alias=True, exclude_none=True).encode()
    return jsonio.dumps(MessageToDict(StreamResponse(task=task)))
