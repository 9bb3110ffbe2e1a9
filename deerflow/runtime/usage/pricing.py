"""Usage as clients see it: tokens and, by the prices of their time, money."""

import re
from collections.abc import Iterable, Sequence
from decimal import Context, Decimal, localcontext
from typing import Any

from deerflow.config.usage import Price, UsageConfig
from deerflow.persistence.usage import ByModel, Counts, split_model_key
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

    def quote(self, model: str) -> str:
        """Return its price as a call stores it: the four rates and the currency, or nothing."""
        if (price := self.of(model)) is None:
            return ""
        return " ".join([*(f"{rate:f}" for rate in _rates(price)), str(self._currency)])

    def payload(self, models: ByModel | None) -> dict[str, Any]:
        by_price: dict[str, dict[str, Counts]] = {}
        for key, each in sorted((models or {}).items()):
            name, quote = split_model_key(key)
            by_price.setdefault(name, {})[quote] = Counts(*each)
        counts = {name: Counts.sum(parts.values()) for name, parts in by_price.items()}
        with localcontext(_EXACT):
            known = {
                name: [self._cost(name, *part) for part in parts.items()]
                for name, parts in by_price.items()
            }
            costs = {name: None if None in each else _sum(each) for name, each in known.items()}
            priced = _money(_sum(map(_sum, known.values()))) if self._currency else None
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

    def _cost(self, model: str, quote: str, counts: Counts) -> Decimal | None:
        """Calls that had no price in today's currency get today's price."""
        *quoted, currency = quote.split(" ", 4)
        if currency == self._currency:
            rates: Sequence[Decimal] = [*map(Decimal, quoted)]
        elif price := self.of(model):
            rates = _rates(price)
        else:
            was_only_refused = not (counts.total_tokens or counts.unreported_calls)
            return Decimal() if self._currency and was_only_refused else None
        cached, stored = counts.cached_tokens, counts.cache_write_tokens
        tokens = counts.input_tokens - cached - stored, cached, stored, counts.output_tokens
        return _sum(count * rate for count, rate in zip(tokens, rates, strict=True)).scaleb(-6)


NO_PRICES = Prices(UsageConfig())


def _rates(price: Price) -> Sequence[Decimal]:
    cached = price.input if price.cached is None else price.cached
    stored = price.input if price.cache_write is None else price.cache_write
    return price.input, cached, stored, price.output


def _sum(amounts: Iterable[Decimal | None]) -> Decimal:
    return sum(filter(None, amounts), Decimal())


def _tokens(counts: Counts) -> dict[str, Any]:
    return counts._asdict() | {"total_tokens": counts.total_tokens}


def _money(amount: Decimal | None) -> str | None:
    """Text, since a number in JSON is read as a float."""
    return None if amount is None else f"{amount.normalize(_EXACT):f}"
