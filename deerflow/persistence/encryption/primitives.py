"""The three kinds of key. Only this module knows `cryptography`."""

import hmac
import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM, AESSIV
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from deerflow.errors import DamagedDataError
from deerflow.persistence.encryption.keys import Context

SECRET_BYTES = 64
_ID_BYTES, _GCM_NONCE_BYTES, _SIV_NONCE_BYTES = 8, 12, 16


def new_secret() -> bytes:
    return os.urandom(SECRET_BYTES)


def key_id_in(data: bytes) -> int:
    """Return the id of the tenant's key that has encrypted `data`."""
    return int.from_bytes(data[:_ID_BYTES], signed=True)


def _altered() -> DamagedDataError:
    return DamagedDataError("an encrypted value has been altered, or moved from another place")


class MasterKey:
    def __init__(self, key: bytes) -> None:
        self._cipher = AESSIV(_derived(key, b"wrapping", SECRET_BYTES))
        #: Stored beside what it wraps, which tells a wrong key from damage.
        self.name = _derived(key, b"name", 8).hex()

    def wrap(self, secret: bytes, place: bytes) -> bytes:
        return self._cipher.encrypt(secret, [place])

    def unwrap(self, wrapped: bytes, place: bytes) -> bytes:
        try:
            return self._cipher.decrypt(wrapped, [place])
        except (InvalidTag, ValueError):
            raise _altered() from None


class TenantKey:
    """AES-SIV, since it may encrypt more values than GCM's random nonces allow."""

    def __init__(self, key_id: int, context: Context, secret: bytes) -> None:
        self.key_id, self.context = key_id, context
        self._header = key_id.to_bytes(_ID_BYTES, signed=True)
        self._cipher = AESSIV(secret)

    def encrypt(self, data: bytes, place: bytes) -> bytes:
        nonce = os.urandom(_SIV_NONCE_BYTES)
        return self._header + nonce + self._cipher.encrypt(data, [place, nonce])

    def decrypt(self, data: bytes, place: bytes) -> bytes:
        start = _ID_BYTES + _SIV_NONCE_BYTES
        try:
            return self._cipher.decrypt(data[start:], [place, data[_ID_BYTES:start]])
        except (InvalidTag, ValueError):
            raise _altered() from None


class DataKey:
    """A thread's key: one half for AES-256-GCM, and one for HMAC-SHA-256."""

    def __init__(self, tenant: TenantKey, secret: bytes) -> None:
        self.key_id, self.context = tenant.key_id, tenant.context
        self._cipher, self._naming = AESGCM(secret[:32]), secret[32:]

    def encrypt(self, data: bytes, place: bytes) -> bytes:
        nonce = os.urandom(_GCM_NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, data, place)

    def decrypt(self, data: bytes, place: bytes) -> bytes:
        try:
            return self._cipher.decrypt(data[:_GCM_NONCE_BYTES], data[_GCM_NONCE_BYTES:], place)
        except (InvalidTag, ValueError):
            raise _altered() from None

    def name_of(self, digest: bytes) -> bytes:
        return hmac.digest(self._naming, digest, "sha256")[: len(digest)]


def _derived(key: bytes, purpose: bytes, length: int) -> bytes:
    return HKDF(SHA256(), length, None, b"deerflow-threads " + purpose).derive(key)
