"""Reads and writes the chunks of one save or restore."""

import threading
from collections.abc import Callable, Iterable

from space_kernels.errors import SpaceKernelsError
from space_kernels.snapshots.layout import CHUNK_BYTES, Piece
from space_kernels.snapshots.manifest import chunk_name
from space_kernels.snapshots.objects import Batch, Folder
from space_kernels.snapshots.pins import Pin
from space_kernels.snapshots.sealing import BrokenSeal, Sealer


class ChunkReader:
    """Notes bad chunks in `damaged`, so that later saves do not build on them."""

    def __init__(
        self,
        objects: Folder,
        sealer: Sealer,
        damaged: set[bytes],
        download: Callable[[bytes], None] | None = None,
    ) -> None:
        self._objects, self._sealer, self._damaged = objects, sealer, damaged
        self._download = download

    def read(self, chunk: bytes) -> bytes:
        return self._open(chunk)[1]

    def sealed(self, chunk: bytes) -> bytes:
        """As it is stored, once it is known to be whole."""
        return self._open(chunk)[0]

    def _open(self, chunk: bytes) -> tuple[bytes, bytes]:
        if self._download and not self.is_sound(chunk):
            self._download(chunk)
        name = chunk_name(chunk)
        sealed = self._objects.get(name)
        if sealed is None:
            raise self._refusal(chunk, "missing")
        try:
            data = self._sealer.open(name, sealed, CHUNK_BYTES)
        except BrokenSeal:
            self._damaged.add(chunk)
            raise self._refusal(chunk, "damaged") from None
        self._damaged.discard(chunk)
        return sealed, data

    def require(self, pieces: Iterable[Piece]) -> None:
        """Reads a chunk only if there is reason to doubt it."""
        for piece in pieces:
            if not self.is_sound(piece.chunk):
                self.read(piece.chunk)

    def is_sound(self, chunk: bytes) -> bool:
        return chunk not in self._damaged and bool(self._objects.size(chunk_name(chunk)))

    def _refusal(self, chunk: bytes, state: str) -> SpaceKernelsError:
        return SpaceKernelsError(
            f"The snapshot's chunk {self._objects.path / chunk_name(chunk)} is {state}.",
            "Restore that file from a backup, or use another snapshot.",
        )


class ChunkWriter:
    """Safe to call from several threads. `added` counts the bytes that were not stored before."""

    def __init__(self, batch: Batch, sealer: Sealer, reader: ChunkReader, pin: Pin) -> None:
        self._batch, self._sealer, self._reader, self._pin = batch, sealer, reader, pin
        self._lock = threading.Lock()
        self.written: set[bytes] = set()
        self.added = 0

    def write(self, data: bytes | memoryview) -> bytes:
        chunk = self._sealer.chunk_id(data)
        self._pin([chunk])
        with self._lock:
            if chunk in self.written or self._reader.is_sound(chunk):
                return chunk
            self.written.add(chunk)
        name = chunk_name(chunk)
        sealed = self._sealer.seal(name, data)
        self._batch.put(name, sealed)
        with self._lock:
            self.added += len(sealed)
        return chunk
