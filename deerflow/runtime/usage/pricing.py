"""Usage as clients see it: tokens and, by today's prices, money."""

import re
from decimal import Context, Decimal, localcontext
from typing import Any

from deerflow.config.usage import Price, UsageConfig
from deerflow.persistence.usage import ByModel, Counts
from deerflow.runtime.usage.replies import undated

#: With digits enough that no sum is rounded, whatever a project has made the default.
_EXACT = Context(prec=60)


class Prices:
    def __init__(self, settings: UsageConfig) -> None:
        self._by_name = {name.casefold(): price for name, price in settings.prices.items()}
        self._currency = settings.currency if settings.prices else None
        self._patterns = [
            (re.compile(".*".join(map(re.escape, name.split("*")))), self._by_name[name])
            for name in sorted(self._by_name, key=lambda name: -len(name.replace("*", "")))
            if "*" in name
        ]

    def of(self, model: str) -> Price | None:
        """Its name comes first, then its name without a date, then the longest pattern."""
        name = model.casefold()
        matches = (price for pattern, price in self._patterns if pattern.fullmatch(name))
        return self._by_name.get(name) or self._by_name.get(undated(name)) or next(matches, None)

    def payload(self, models: ByModel | None) -> dict[str, Any]:
        counts = {name: Counts(*each) for name, each in sorted((models or {}).items())}
        with localcontext(_EXACT):
            costs = {name: self._cost(name, each) for name, each in counts.items()}
            priced = (
                _money(sum(filter(None, costs.values()), Decimal())) if self._currency else None
            )
        unpriced = [name for name, cost in costs.items() if cost is None]
        return _tokens(Counts.sum(counts.values())) | {
            "cost": None if unpriced else priced,
            "priced_cost": priced,
            "currency": self._currency,
            "unpriced_models": unpriced,
            "models": {
                name: _tokens(each) | {"cost": _money(costs[name])} for name, each in counts.items()
            },
        }

    def _cost(self, model: str, counts: Counts) -> Decimal | None:
        if (price := self.of(model)) is None:
            was_only_refused = not (counts.total_tokens or counts.unreported_calls)
            return Decimal() if self._currency and was_only_refused else None
        cached, stored = counts.cached_tokens, counts.cache_write_tokens
        return (
            (counts.input_tokens - cached - stored) * price.input
            + cached * (price.input if price.cached is None else price.cached)
            + stored * (price.input if price.cache_write is None else price.cache_write)
            + counts.output_tokens * price.output
        ).scaleb(-6)


NO_PRICES = Prices(UsageConfig())


def _tokens(counts: Counts) -> dict[str, Any]:
    return counts._asdict() | {"total_tokens": counts.total_tokens}


def _money(amount: Decimal | None) -> str | None:
    """Text, since a number in JSON is read as a float."""
    return None if amount is None else f"{amount.normalize(_EXACT):f}"
