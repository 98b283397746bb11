"""Keeps a clean-up away from the chunks that a save or a restore is using."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator

Pin = Callable[[Iterable[bytes]], None]


class Pins:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held: dict[object, set[bytes]] = {}
        self._one_sweep = threading.Lock()
        self._spared: set[bytes] | None = None

    @contextlib.contextmanager
    def holding(self) -> Iterator[Pin]:
        """A chunk that is seen to exist after it was pinned stays until the block ends."""
        holder = object()
        held: set[bytes] = set()

        def pin(chunks: Iterable[bytes]) -> None:
            with self._lock:
                held.update(chunks)

        with self._lock:
            self._held[holder] = held
        try:
            yield pin
        finally:
            with self._lock:
                del self._held[holder]
                # A sweep that is under way may have read the manifests before this one was added.
                if self._spared is not None:
                    self._spared |= held

    @contextlib.contextmanager
    def sweeping(self) -> Iterator[None]:
        """Must be entered before the manifests are listed."""
        with self._one_sweep:
            with self._lock:
                self._spared = set()
            try:
                yield
            finally:
                with self._lock:
                    self._spared = None

    @contextlib.contextmanager
    def judging(self, chunk: bytes) -> Iterator[bool]:
        """Tells a sweep whether the chunk is free. The answer holds until the block ends."""
        with self._lock:
            assert self._spared is not None
            yield not any(chunk in held for held in (self._spared, *self._held.values()))
