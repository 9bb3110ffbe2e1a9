"""Where a tool call stands. The client carries that, so that any process can take the call up."""

import base64
from typing import Self

from pydantic import BaseModel, Field, StrictInt, StrictStr

from deerflow import jsonio
from deerflow.errors import InvalidInputError
from deerflow.runtime.ids import Id


class Place(BaseModel):
    """It is an event's id, an elicitation's id, or a `requestState`. It grants no right."""

    run_id: Id
    request_id: StrictInt | StrictStr = 0
    progress_token: StrictInt | StrictStr | None = None
    #: The progress that was last reported.
    progress: int = Field(default=0, ge=0, lt=2**53)
    #: The number of the last event of its thread that was read.
    seq: int = Field(default=0, ge=0, lt=2**63)
    #: The interrupt that the client has been asked about.
    asked: str | None = None

    def encode(self) -> str:
        rest = self.model_dump_json(exclude={"run_id"}, exclude_defaults=True)
        return f"{self.run_id}.{base64.urlsafe_b64encode(rest.encode()).decode()}"

    @classmethod
    def decode(cls, text: object, field: str) -> Self:
        run_id, _, rest = str(text).partition(".")
        try:
            fields = jsonio.loads(base64.b64decode(rest, "-_", validate=True))
            return cls.model_validate({**fields, "run_id": run_id})
        except (InvalidInputError, TypeError, ValueError):
            raise InvalidInputError(f"{field}: is not one that this server has given") from None
