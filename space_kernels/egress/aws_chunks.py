"""Signs anew an S3 upload in which each chunk's signature follows from the one before."""

import hashlib
import re
from collections.abc import Callable

from space_kernels.base.units import MIB
from space_kernels.egress.decisions import Refusal

_LARGEST_CHUNK, _LONGEST_LINE = MIB, 1024
_HEAD = re.compile(rb"([0-9A-Fa-f]{1,16});chunk-signature=([0-9a-f]{64})\r\n")
_TRAILER = re.compile(rb"x-amz-trailer-signature: ?([0-9a-f]{64})\r?\n")
_NOTHING = hashlib.sha256().hexdigest()


class ChunkSigner:
    """Only signatures change, so the body keeps its length."""

    def __init__(self, seed: str, sign: Callable[..., str]) -> None:
        self._last, self._sign = seed, sign
        self._held = bytearray()
        self._ended, self._trailers = False, hashlib.sha256()

    def feed(self, data: bytes) -> bytes:
        """A signature comes before its chunk, so each chunk is held until it is whole."""
        self._held += data
        done = 0
        while end := self._held.find(b"\n", done, done + _LONGEST_LINE) + 1:
            line = bytes(self._held[done:end])
            if not (size := self._trailer(line, done) if self._ended else self._chunk(line, done)):
                break
            done += size
        if not end and len(self._held) - done >= _LONGEST_LINE:
            raise Refusal("its signed chunks are malformed", status=400)
        signed = bytes(self._held[:done])
        del self._held[:done]
        return signed

    def finish(self) -> None:
        if self._held or not self._ended:
            raise Refusal("its signed chunks were cut short", status=400)

    def _chunk(self, line: bytes, at: int) -> int:
        if not (head := _HEAD.fullmatch(line)):
            raise Refusal("its signed chunks are malformed", status=400)
        size, start = int(head[1], 16), at + len(line)
        if size > _LARGEST_CHUNK:
            raise Refusal("it has a signed chunk of over 1 MiB; use smaller ones", status=413)
        # The last chunk is empty, and trailers take the place of its line end.
        length = len(line) + (size and size + 2)
        if len(self._held) < at + length:
            return 0
        digest = hashlib.sha256(self._held[start : start + size]).hexdigest()
        self._put(at + head.start(2), "PAYLOAD", _NOTHING, digest)
        self._ended = not size
        return length

    def _trailer(self, line: bytes, at: int) -> int:
        if signature := _TRAILER.fullmatch(line):
            self._put(at + signature.start(1), "TRAILER", self._trailers.hexdigest())
        elif line.strip():
            self._trailers.update(line.strip() + b"\n")
        return len(line)

    def _put(self, at: int, kind: str, *digests: str) -> None:
        self._last = self._sign(kind, self._last, *digests)
        self._held[at : at + len(self._last)] = self._last.encode()
