"""The body that asks for a run, on either family of routes."""

from typing import Literal, Self

from pydantic import model_validator
from starlette.requests import HTTPConnection

from app.gateway.access import user_of_request
from app.gateway.header_settings import settings_from_headers, trace_from_headers
from app.gateway.idempotency import key_of
from app.gateway.observer import request_id_of
from app.gateway.services import runtime_of
from deerflow.runtime.ids import Name
from deerflow.runtime.options import CheckpointAddress, RunOptions
from deerflow.runtime.runs.launcher import Draft


class CreateRun(RunOptions):
    assistant_id: Name
    checkpoint_id: Name | None = None
    checkpoint_during: bool | None = None
    if_not_exists: Literal["create", "reject"] = "reject"
    on_completion: Literal["delete", "keep"] = "delete"
    on_disconnect: Literal["cancel", "continue"] = "continue"

    @model_validator(mode="after")
    def _from_older_fields(self) -> Self:
        if self.checkpoint_id:
            at = self.checkpoint or CheckpointAddress()
            self.checkpoint = at.model_copy(update={"checkpoint_id": self.checkpoint_id})
        if self.checkpoint and not (self.checkpoint.checkpoint_id or self.checkpoint.checkpoint_ns):
            self.checkpoint = None
        if self.checkpoint_during is False and "durability" not in self.model_fields_set:
            self.durability = "exit"
        return self

    async def draft(self, request: HTTPConnection, thread_id: str | None) -> Draft:
        draft = await self.unkeyed_draft(request, thread_id)
        draft.key = await key_of(request, thread_id)
        return draft

    async def unkeyed_draft(self, request: HTTPConnection, thread_id: str | None) -> Draft:
        runtime = runtime_of(request)
        await runtime.webhooks.check(self.webhook)
        return await runtime.launcher.draft(
            thread_id,
            self.assistant_id,
            self,
            create_thread=self.if_not_exists == "create",
            keep_thread=self.on_completion == "keep",
            from_headers=settings_from_headers(request) | trace_from_headers(request),
            user=user_of_request(request),
            request_id=request_id_of(request.scope),
        )
