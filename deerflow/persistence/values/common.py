"""What stored rows have in common. Most are too short to compress without a start from this.

The bytes are part of the storage format: changing one makes every stored row unreadable.
"""

from typing import Any

from ormsgpack import Ext, packb

_NODE = Ext(1, bytes(16))
_UUID = Ext(3, bytes(16))
_VERSION = Ext(4, bytes(8))
_MESSAGE_ID = "00000000-0000-0000-0000-000000000000"
_MILLISECONDS = 1_800_000_000_000

_WORDS = (
    b'{"assistant_id":"","graph_id":"","stateless":false,"survives_rollback":false,"options":{'
    b'"multitask_strategy":"enqueue","durability":"sync","stream_mode":["values","updates",'
    b'"messages-tuple"],"config":{"configurable":{},"tags":[],"metadata":{}},"context":{},'
    b'"metadata":{"created_by":"system"}}}\xa9thread_id\xacassistant_id\xa8graph_id\xaacreated_by'
    b'[{"content":"","additional_kwargs":{},"response_metadata":{},"type":"AIMessageChunk",'
    b'"name":null,"id":"lc_run--","tool_calls":[],"invalid_tool_calls":[],"usage_metadata":null'
    b"\xacinput_tokens\xadoutput_tokens\xactotal_tokens\xadfinish_reason\xa4stop\xaamodel_name"
    b"\xa4args\xa9tool_call\xae__pregel_tasks\xad__interrupt__\xbdcounters_since_delta_snapshot"
)


def _message(module: str, name: str, **own: Any) -> list[Any]:
    empty = {"content": "", "additional_kwargs": {}, "response_metadata": {}}
    fields = {**empty, "type": module, "name": None, "id": _MESSAGE_ID, **own}
    dumped = [f"langchain_core.messages.{module}", name, fields, "model_validate_json"]
    return [4, "msgpack", packb(Ext(5, packb(dumped))), _NODE]


def _checkpoint(
    versioned: list[str], ran: list[str], updated: list[str], source: str, parents: dict[str, Ext]
) -> list[Any]:
    seen = {node: {node if node == "__start__" else f"branch:to:{node}": _VERSION} for node in ran}
    fields = {
        "v": 4,
        "ts": "2027-01-01T00:00:00.000000+00:00",
        "channel_versions": dict.fromkeys(versioned, _VERSION),
        "versions_seen": {"__input__": {}, **seen},
        "updated_channels": updated,
    }
    values = {"messages": _NODE} | {name: None for name in updated if name != "messages"}
    return [fields, values, {}, {"source": source, "step": 1, "parents": parents}, _NODE, None]


def _turn(node: str) -> list[Any]:
    """The rows of a turn that one node answers. LangChain's agents call it `model` or `agent`."""
    branch = f"branch:to:{node}"
    channels, ran = ["__start__", "messages", branch], ["__start__", node]
    update = [b'{"%b":{"messages":' % node.encode(), _NODE, b"}}"]
    return [
        [_UUID, [["updates", _MILLISECONDS, update]]],
        [_UUID, "~__pregel_pull, __start__", [["messages", _NODE], [branch, None]]],
        [_UUID, f"~__pregel_pull, {node}", [["messages", _NODE]]],
        _checkpoint(channels, ran, ["__start__"], "input", {}),
        _checkpoint(channels, ran, [branch, "messages"], "loop", {}),
        _checkpoint(channels, ran, ["messages"], "loop", {}),
    ]


_ROWS = [
    _message("tool", "ToolMessage", tool_call_id="call_", artifact=None, status="success"),
    _message("human", "HumanMessage"),
    _message("ai", "AIMessage", tool_calls=[], invalid_tool_calls=[], usage_metadata=None),
    [3, 3, None, ["role", "user", "content", _NODE, "id", _MESSAGE_ID]],
    [_UUID, [["run.started", _MILLISECONDS, [b'{"attempt":1}']]]],
    [_UUID, [["run.result", _MILLISECONDS, [b'{"messages":', _NODE, b"}"]]]],
    [_UUID, [["run.ended", _MILLISECONDS, [b'{"status":"success"}']]]],
    _checkpoint(["__start__"], [], ["__start__"], "input", {"": _UUID}),
    *(row for node in ("tools", "agent", "model") for row in _turn(node)),
]

COMMON_BYTES = _WORDS + b"".join(map(packb, _ROWS))
