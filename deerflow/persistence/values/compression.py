"""Compression of stored bytes, with a checksum."""

import threading

import zstandard as zstd

from deerflow.errors import DamagedDataError
from deerflow.persistence.values.common import COMMON_BYTES

_COMMON = zstd.ZstdCompressionDict(COMMON_BYTES, dict_type=zstd.DICT_TYPE_RAWCONTENT)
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
