"""Whether a user may start a run, and on which thread."""

from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from deerflow.errors import AuthHandlerError, NotFoundError
from deerflow.persistence.assistants import Assistant
from deerflow.persistence.metadata_filter import MetadataFilter
from deerflow.persistence.thread_keys import ThreadKey
from deerflow.persistence.thread_meta import rows as thread_rows
from deerflow.persistence.thread_meta.base import NewThread
from deerflow.persistence.transaction import Transaction
from deerflow.runtime.auth.policy import as_uuid
from deerflow.runtime.auth.users import USER_PREFIX, user_settings, without_secrets
from deerflow.runtime.options import RunOptions
from deerflow.runtime.permissions.access import Access, claimed, metadata_in

#: The options that a handler may change in `value["kwargs"]`.
_CHANGEABLE = ("input", "command", "config", "context")


@dataclass(slots=True)
class RunGrant:
    access: Access
    #: The caller's options, as the handler has left them.
    options: RunOptions
    scope: MetadataFilter | None

    async def claim(self, new: NewThread) -> NewThread:
        """Make the thread that comes with the run the user's."""
        new.owner = without_secrets(self.access.user)
        if new.listed:  # or a run would be a way around the handler for `threads.create`
            await self.access.new_thread(new, exist_ok=True)
            new.metadata = claimed(self.scope, {"metadata": new.metadata})
        elif self.scope:
            new.metadata = self.scope.completed(new.metadata)
        return new

    def check(self, transaction: Transaction, thread: ThreadKey) -> None:
        """Check again as the run is stored: someone else may have made the thread meanwhile."""
        row = thread_rows.get(transaction, thread.thread_id)
        if row and self.scope and not self.scope.admits(row["metadata"]):
            raise NotFoundError("Thread", thread.thread_id)


async def grant_run(
    access: Access,
    assistant: Assistant | None,
    thread_id: str | None,
    run_id: str,
    options: RunOptions,
    *,
    create_thread: bool,
) -> RunGrant:
    value = {
        "thread_id": as_uuid(thread_id),
        "assistant_id": as_uuid(assistant.assistant_id if assistant else None),
        "run_id": as_uuid(run_id),
        "status": "pending",
        "metadata": dict(options.metadata),
        "prevent_insert_if_inflight": options.multitask_strategy == "reject",
        "multitask_strategy": options.multitask_strategy,
        "if_not_exists": "create" if create_thread else "reject",
        "after_seconds": options.after_seconds,
        "kwargs": _kwargs(access, options) | {"temporary": thread_id is None},
    }
    scope = await access.ask("threads", "create_run", value)
    if thread_id and scope:
        metadata = await access.authorizer.metadata_of(thread_id)
        if not (create_thread if metadata is None else scope.admits(metadata)):
            raise NotFoundError("Thread", thread_id)
    if assistant:
        await access.use_assistant(assistant)
    return RunGrant(access, _as_left(options, value), scope)


def _kwargs(access: Access, options: RunOptions) -> dict[str, Any]:
    config = options.config.plain()
    config["configurable"] = config.get("configurable", {}) | user_settings(access.user)
    shown = ("stream_mode", "interrupt_before", "interrupt_after", "webhook", "durability")
    return {name: getattr(options, name) for name in shown} | {
        "input": options.input,
        "command": options.command and options.command.model_dump(exclude_defaults=True),
        "config": config,
        "context": dict(options.context),
    }


def _as_left(options: RunOptions, value: dict[str, Any]) -> RunOptions:
    kwargs = {name: value["kwargs"].get(name) for name in _CHANGEABLE}
    try:
        left = RunOptions.model_validate(kwargs)
    except ValidationError:
        raise AuthHandlerError("The handler for threads.create_run left invalid kwargs") from None
    # The two mirror each other, and a handler changes only one of them.
    before = options.config.plain().get("configurable", {})
    own = {k: v for k, v in left.config.configurable.items() if not k.startswith(USER_PREFIX)}
    if own != before or left.context != options.context:
        changes = {k: v for k, v in left.context.items() if options.context.get(k, ()) != v}
        changes |= {k: v for k, v in own.items() if before.get(k, ()) != v}
        dropped = (before.keys() - own.keys()) | (options.context.keys() - left.context.keys())
        merged = left.context | own | changes
        left.context = own = {k: v for k, v in merged.items() if k not in dropped}
    left.config.configurable = own
    update = {name: getattr(left, name) for name in _CHANGEABLE}
    return options.model_copy(update=update | {"metadata": metadata_in(value)})
