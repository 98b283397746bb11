"""Turns plain bytes into a stored object and back: compression, encryption and chunk ids."""

import hmac
import os
import sys

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ID_BYTES = 16

_RAW, _ZSTD = b"\0", b"\1"
_NONCE_BYTES = 12
_HEADER_BYTES = 1 + _NONCE_BYTES
_LEVEL = 1
_SAMPLES, _SAMPLE_BYTES = 16, 1024


class BrokenSeal(Exception):
    """The object is not what was stored under its name."""


class Cipher:
    def __init__(self, key: bytes) -> None:
        self.key, self._cipher = key, ChaCha20Poly1305(key)

    def seal(self, name: str, data: bytes | memoryview) -> bytes:
        codec, body = _RAW, data
        if _looks_compressible(data) and len(packed := zstd.compress(data, _LEVEL)) < len(data):
            codec, body = _ZSTD, packed
        nonce = os.urandom(_NONCE_BYTES)
        return codec + nonce + self._cipher.encrypt(nonce, body, codec + name.encode())

    def open(self, name: str, sealed: bytes, limit: int) -> bytes:
        """Returns what was sealed under `name`, and never expands it past `limit` bytes."""
        if len(sealed) < _HEADER_BYTES:
            raise BrokenSeal(name)
        codec, nonce, body = sealed[:1], sealed[1:_HEADER_BYTES], memoryview(sealed)[_HEADER_BYTES:]
        try:
            data = self._cipher.decrypt(nonce, body, codec + name.encode())
            if codec == _RAW:
                return data
            decompressor = zstd.ZstdDecompressor()
            data = decompressor.decompress(data, limit + 1)
        except (InvalidTag, zstd.ZstdError) as error:
            raise BrokenSeal(name) from error
        if len(data) > limit or not decompressor.eof:
            raise BrokenSeal(name)
        return data


class Sealer(Cipher):
    def __init__(self, data_key: bytes) -> None:
        keys = HKDF(SHA256(), 64, salt=None, info=b"space-kernels snapshots 1").derive(data_key)
        super().__init__(keys[:32])
        self._id_key = keys[32:]

    def chunk_id(self, data: bytes | memoryview) -> bytes:
        return hmac.digest(self._id_key, data, "sha256")[:ID_BYTES]


def _looks_compressible(data: bytes | memoryview) -> bool:
    """Judges by samples. Arrays of measured floats shrink by a few percent, at a high price."""
    step = len(data) // _SAMPLES
    if step < 4 * _SAMPLE_BYTES:
        return True
    sample = b"".join(data[i * step : i * step + _SAMPLE_BYTES] for i in range(_SAMPLES))
    return len(zstd.compress(sample, _LEVEL)) < 0.9 * len(sample)
