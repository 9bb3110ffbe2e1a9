"""Compression of stored bytes, with a checksum."""

import threading

import zstandard as zstd

from deerflow.errors import DamagedDataError

# Most rows are too short to compress by themselves, so all start from what they have in common.
# These bytes are part of the storage format: changing one makes every stored row unreadable.
_COMMON = zstd.ZstdCompressionDict(
    b"multitask_strategy\xa7enqueue\xaaon_disconnect\xaadurability\xa5async\xabstream_mode\xa6values"
    b"\xa7updates\xaemessages-tuple\xa5input\xa7command\xa6config\xacconfigurable\xa7context"
    b"\xa8metadata\xacassistant_id\xa8graph_id\xaacreated_by\xa6system\xabrun.started"
    b'\xa9run.ended{"attempt":1}{"status":"success"}{"messages":'
    b'[{"content":"","additional_kwargs":{},"response_metadata":{},"type":"AIMessageChunk",'
    b'"name":null,"id":"lc_run--","tool_calls":[],"invalid_tool_calls":[],"usage_metadata":null'
    b"\xacinput_tokens\xadoutput_tokens\xactotal_tokens\xadfinish_reason\xa4stop\xaamodel_name"
    b"\x94\xbclangchain_core.messages.tool\xabToolMessage\xactool_call_id\xa8artifact\xc0"
    b"\xa6status\xa7success\xa4args\xa9tool_call\xa4role\xa4user"
    b"\xa7msgpack\x94\xbdlangchain_core.messages.human\xacHumanMessage\x86\xa7content\xa0"
    b"\xb1additional_kwargs\x80\xb1response_metadata\x80\xa4type\xa5human\xa4name\xc0\xa2id\xd9$"
    b"\x94\xbalangchain_core.messages.ai\xa9AIMessage\x89\xa7content\xa0\xb1additional_kwargs\x80"
    b"\xb1response_metadata\x80\xa4type\xa2ai\xa4name\xc0\xa2id\xd9$\xaatool_calls\x90"
    b"\xb2invalid_tool_calls\x90\xaeusage_metadata\xc0\xb3model_validate_json"
    b"~__pregel_pull, __start__\xae__pregel_tasks\xad__interrupt__\xafbranch:to:tools"
    b"\xafbranch:to:model\xafbranch:to:agent\xbdcounters_since_delta_snapshot"
    b"\xa6source\xa4loop\xa4step\xa7parents\x80\xa1v\x04\xa2ts\xd9 2026-01-01T00:00:00.000000+00:00"
    b"\xb0updated_channels\xadversions_seen\xa9__input__\x80\xb0channel_versions\xa9__start__"
    b"\xa8messages\xd9)00000000000000000000000000000001.",
    dict_type=zstd.DICT_TYPE_RAWCONTENT,
)
_LEVEL = 3


class _Codecs(threading.local):
    """zstd's contexts are worth reusing, and not safe to share between threads."""

    def __init__(self) -> None:
        self.compressor = _compressor(_COMMON)
        self.decompressor = zstd.ZstdDecompressor(_COMMON)


def _compressor(dictionary: zstd.ZstdCompressionDict) -> zstd.ZstdCompressor:
    return zstd.ZstdCompressor(_LEVEL, dictionary, write_checksum=True, write_dict_id=False)


def _dictionary(base: bytes) -> zstd.ZstdCompressionDict:
    return zstd.ZstdCompressionDict(base, dict_type=zstd.DICT_TYPE_RAWCONTENT)


_codecs = _Codecs()


def compress(body: bytes, base: bytes | None = None) -> bytes:
    """Compress `body`, leaving out what it has in common with `base`."""
    return (_codecs.compressor if base is None else _compressor(_dictionary(base))).compress(body)


def decompress(data: bytes, base: bytes | None = None) -> bytes:
    codec = _codecs.decompressor if base is None else zstd.ZstdDecompressor(_dictionary(base))
    try:
        return codec.decompress(data)
    except (zstd.ZstdError, TypeError, MemoryError) as error:
        raise DamagedDataError(f"a stored row is unreadable ({error})") from None
