"""What the comparison of two threads ignores, and what it does not."""

import uuid

import pytest

from deerflow_testing import assert_same_threads, thread_differences


def thread(**values):
    return {"state": {"values": values}, "history": []}


def paths(left, right, **options):
    return [line.partition(":")[0] for line in thread_differences(left, right, **options)]


def calling(first, second, answered):
    calls = [{"name": "look", "args": {}, "id": each} for each in (first, second)]
    blocks = [{"type": "tool_use", "id": each} for each in (first, second)]
    response = {"id": str(uuid.uuid4()), "created_at": str(uuid.uuid1())}
    return thread(
        results={first: f"see {second}."},
        chat=[
            {"type": "ai", "content": blocks, "tool_calls": calls, "response_metadata": response},
            {"role": "tool", "content": "", "tool_call_id": answered, "id": str(uuid.uuid4())},
        ],
    )


def test_ids_are_ignored_also_where_text_and_keys_refer_to_them():
    left, right = calling("call_1", "call_2", "call_1"), calling("call_2", "call_21", "call_2")
    right["state"]["values"]["results"] = {"call_2": "see call_21."}
    assert_same_threads(left, right)


def test_a_reference_to_another_thing_is_a_difference():
    left, right = calling("call_a", "call_b", "call_a"), calling("call_x", "call_y", "call_y")
    assert paths(left, right) == ["state.values.chat[1].tool_call_id"]


def test_two_ids_are_not_the_same_as_one_twice():
    left, right = (
        thread(m=[{"type": "ai", "content": "", "id": n} for n in ids]) for ids in ("ab", "cc")
    )
    assert paths(left, right) == paths(right, left) == ["state.values.m[1].id"]


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ({"id": str(uuid.uuid4())}, {"id": str(uuid.uuid4())}),
        ({"run_id": "a" * 32}, {"run_id": "b" * 32}),
        ({"created_at": "2026-01-01T00:00:00Z"}, {"created_at": "2026-01-02T00:00:00Z"}),
        ({"type": "ai", "id": "1", "content": "1"}, {"type": "ai", "id": "2", "content": "2"}),
        ({"type": "ai", "id": None, "content": ""}, {"type": "ai", "id": "2", "content": ""}),
        ({"type": "tool_call", "args": {"id": "1"}}, {"type": "tool_call", "args": {"id": "2"}}),
        (1, True),
        ({"a": None}, {}),
        ([1], [1, 2]),
    ],
)
def test_the_graphs_own_data_counts(left, right):
    assert len(thread_differences(thread(x=left), thread(x=right))) == 1


def test_the_ends_of_paths_can_be_ignored():
    left, right = (thread(orders=[{"id": n, "paid": n}], id=n, valid=n) for n in (1, 2))
    assert paths(left, right, ignore=["orders[*].id", "paid"]) == [
        "state.values.id",
        "state.values.valid",
    ]
    assert paths(left, right, ignore="id") == ["state.values.orders[0].paid", "state.values.valid"]


def test_the_message_shows_where_long_texts_part():
    with pytest.raises(AssertionError, match=r'state.values.x: "…a+b" != "…a+c"'):
        assert_same_threads(thread(x="a" * 999 + "b"), thread(x="a" * 999 + "c"))


def test_only_snapshots_are_compared():
    with pytest.raises(TypeError, match="snapshot"):
        assert_same_threads("thread-1", "thread-1")
