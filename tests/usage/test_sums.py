"""Sums over any span, prices, and the shapes in which providers' packages report usage."""

import random
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, Generation, LLMResult

from deerflow.config.app_config import load_app_config
from deerflow.errors import ConfigError
from deerflow.persistence import usage
from deerflow.persistence.database import Database
from deerflow.persistence.usage import Counts, ModelCall, Spender
from deerflow.runtime.usage.pricing import NO_PRICES, Prices
from deerflow.runtime.usage.replies import counts_of, name_of

START = datetime(2030, 1, 1, tzinfo=UTC)


def test_a_span_has_the_same_sum_before_and_after_its_hours_are_summed(database_url):
    chance = random.Random(1)

    def moment():
        return START + timedelta(minutes=15 * chance.randrange(20))

    def store(calls, transaction):
        for call in calls:
            usage.store_call(transaction, None, call)

    def check(stored):
        for since, until in (sorted([moment(), moment()]) for _ in range(20)):
            total = sum(c.counts.input_tokens for c in stored if since <= c.called_at < until)
            found = database.read(partial(usage.totals, since=since, until=until, by=[]))
            assert Counts.sum(found.get((), {}).values()).input_tokens == total

    spender = Spender("thread", "assistant", "graph", "ann")
    calls = [
        ModelCall(spender, moment(), n, chance.choice("ab"), Counts(1, input_tokens=n))
        for n in range(700)
    ]
    with Database(database_url) as database, ThreadPoolExecutor(3) as pool:
        for stored in calls[:100], calls:  # the first are stored again, as after a lost answer
            database.write(partial(store, stored))
            check(stored)
            while any([*pool.map(database.write, [usage.sum_up] * 3)]):
                pass
            assert not database.read(usage.has_new_calls)
            check(stored)


def prices_in(tmp_path, text):
    (tmp_path / "config.yaml").write_text(f"usage:\n  currency: EUR\n  prices:\n{text}")
    return Prices(load_app_config(tmp_path / "config.yaml", environment={}).usage)


def test_prices_go_by_name_and_then_by_the_longest_pattern(tmp_path):
    names = ["*", "gpt-*", "gpt-5-m*", "GPT-5", "gpt-5-2030-01-31", "a.[b]"]
    lines = [f'    "{name}": {{input: {n}, output: 0}}\n' for n, name in enumerate(names)]
    prices = prices_in(tmp_path, "".join(lines))
    asked = ["o3", "gpt-4", "gpt-5-mini", "gpt-5-2029-01-01", "gpt-5-2030-01-31", "a.[b]"]
    assert [prices.of(name).input for name in asked] == [0, 1, 2, 3, 4, 5]


def test_money_is_decimal(tmp_path):
    prices = prices_in(tmp_path, "    m: {input: 0.1, output: 0.2, cache_write: 1e-3}")
    counts = Counts(1, input_tokens=2 * 10**6, cached_tokens=10**6, cache_write_tokens=10**6)
    found = prices.payload({"m": counts._replace(output_tokens=10**6), "typo": Counts(1, 1)})
    assert (found["cost"], found["currency"]) == ("0.301", "EUR")
    assert prices.payload({"other": Counts(1, 0, 1)})["cost"] is None
    assert NO_PRICES.payload({"m": counts})["cost"] is NO_PRICES.payload(None)["cost"] is None


def test_a_call_keeps_the_price_of_its_time(tmp_path):
    old, new = (prices_in(tmp_path, f"    m: {{input: {n}, output: 0}}") for n in ("1e+1", 300))
    million = Counts(1, input_tokens=10**6)
    used = {usage.model_key("m", each.quote("m")): million for each in (old, new)}
    both = new.payload(used)["models"]["m"]
    assert (both["calls"], both["cost"]) == (2, "310")
    without = prices_in(tmp_path, "    other: {input: 1, output: 1}")
    assert without.payload(used)["cost"] == "310"
    found = without.payload(used | {"m": million})
    assert (found["cost"], found["priced_cost"], found["unpriced_models"]) == (None, "310", ["m"])
    assert new.payload(used | {"m": million})["cost"] == "610"
    assert new.payload({usage.model_key("m", "1 1 1 1 US $"): million})["cost"] == "300"
    assert NO_PRICES.payload(used)["cost"] is None


@pytest.mark.parametrize(
    ("price", "cause"),
    [
        ("{input: 1}", "m.output: Field required"),
        ("{input: -1, output: 1}", "m.input: Input should be greater"),
        ("{input: .nan, output: 1}", "m.input: Input should be a finite"),
        ("{input: 1, output: 1, cahced: 1}", "m.cahced"),
    ],
)
def test_a_bad_price_is_refused(tmp_path, price, cause):
    with pytest.raises(ConfigError, match=cause):
        prices_in(tmp_path, f"    m: {price}")


def reply(model="", total=12, **details):
    counts = {"input_tokens": 10, "output_tokens": 2, "total_tokens": total}
    about = {"usage_metadata": counts | {"input_token_details": details}}
    message = AIMessage("", response_metadata={"model_name": model}, **about)
    return LLMResult(generations=[[ChatGeneration(message=message)] * 2])


@pytest.mark.parametrize(
    ("result", "tokens"),
    [
        (reply(flex_cache_read=3, flex=7), (10, 3, 0, 2, 0)),
        (reply(cache_read=1, cache_creation=4), (10, 1, 4, 2, 0)),
        (reply(cache_creation=4, ephemeral_5m_input_tokens=4), (10, 0, 4, 2, 0)),
        (reply(cache_creation=0, ephemeral_1h_input_tokens=4), (10, 0, 4, 2, 0)),
        (reply(total=20), (10, 0, 0, 10, 8)),
        (
            LLMResult(
                generations=[[Generation(text="")]],
                llm_output={"token_usage": {"prompt_tokens": 5, "completion_tokens": 1}},
            ),
            (5, 0, 0, 1, 0),
        ),
    ],
)
def test_each_shape_of_usage(result, tokens):
    assert counts_of(result) == (1, 0, 0, *tokens)


@pytest.mark.parametrize(
    ("asked", "answered", "name"),
    [
        ("claude-haiku-4-5", "claude-haiku-4-5-20251001", "claude-haiku-4-5"),
        ("gpt-4o-2024-08-06", "gpt-4o-2024-08-06", "gpt-4o-2024-08-06"),
        ("my-deployment", "gpt-4o-2024-08-06", "gpt-4o-2024-08-06"),
        ("auto", "qwen/qwen3qwen/qwen3", "qwen/qwen3"),
        ("lo\0cal", "", "local"),
        (None, "", "unknown"),
    ],
)
def test_a_models_name(asked, answered, name):
    assert name_of(asked, reply(answered)) == name
