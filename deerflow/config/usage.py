"""The prices of models."""

import json
from decimal import Decimal
from typing import Annotated, Any

from pydantic import ConfigDict, Field, field_validator

from deerflow.config.files import Section

PerMillion = Annotated[Decimal, Field(ge=0, le=10**12, decimal_places=12)]


class Price(Section):
    """For a million tokens."""

    model_config = ConfigDict(extra="forbid")  # a misspelt key would give wrong sums

    input: PerMillion
    output: PerMillion
    cached: PerMillion | None = None
    """Input that is read from the provider's cache. By default as `input`."""
    cache_write: PerMillion | None = None
    """Input that is written to the provider's cache. By default as `input`."""


class UsageConfig(Section):
    currency: str = Field(default="USD", min_length=1, max_length=20)
    """What the prices are in."""
    prices: dict[str, Price] = {}
    """By a model's name, or a pattern in which `*` stands for any characters."""

    @field_validator("prices", mode="before")
    @classmethod
    def _by_name(cls, given: Any) -> Any:
        if isinstance(given, str):
            try:
                given = json.loads(given, parse_float=Decimal)
            except ValueError:
                raise ValueError("expected a mapping of models to prices, or its JSON") from None
        return {str(k).strip(): v for k, v in given.items()} if isinstance(given, dict) else given
