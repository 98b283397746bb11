"""The histories of one user's kernels, in the store's folder and under its key. Calls block."""

import contextlib
import shutil
import threading
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from space_kernels.base.units import GIB
from space_kernels.daemon.storage.formats import Record
from space_kernels.history.history import History
from space_kernels.history.outputs import Outputs
from space_kernels.snapshots.store import Store

_FOLDER = "history"
_LARGEST_SEGMENT = GIB


class Histories:
    def __init__(self, store: Callable[[], Store]) -> None:
        """`store` gives one that is fit for writing."""
        self._store = store
        self.quota: Callable[[], int] = lambda: 0  # of the whole store
        self._open: dict[str, History] = {}  # by the name of the kernel's folder
        self.living: set[str] = set()
        self._lock = threading.Lock()

    def of(self, record: Record) -> History:
        with self._lock:
            if record.folder not in self._open:
                store = self._store()
                folder = store.objects.path / _FOLDER / record.folder
                self._open[record.folder] = History(folder, store.sealer(), 0)
            self._open[record.folder].limit = min(_LARGEST_SEGMENT, self.quota() // 8)
            return self._open[record.folder]

    def outputs(self, record: Record) -> Outputs:
        store = self._store()
        return Outputs(store.objects.path / _FOLDER / record.folder, store.sealer())

    def usage(self, store: Store) -> int:
        return sum(map(_size, (store.objects.path / _FOLDER).glob("*/*")))

    def trim(self, histories: Iterable[History]) -> None:
        """Together they get a quarter of the quota. The oldest segments go first."""
        closed = []
        for history in histories:
            began = 0.0
            for each in history.outlines()[:-1]:
                began = max(began, each.start.taken)  # one after a rollback has an old snapshot
                closed.append((began, each, history))
        excess = sum(each.size for _, each, _ in closed) - self.quota() // 4
        for _, each, history in sorted(closed, key=lambda entry: entry[0]):
            if excess > 0:
                history.drop_before(each.number + 1)
                excess -= each.size

    def sweep(self, store: Store, on_record: Callable[[], Collection[str]]) -> None:
        """Deletes those of kernels that have ended."""
        folders = [*(store.objects.path / _FOLDER).glob("*")]
        wanted = {*self.living, *on_record()} if folders else ()
        for folder in folders:
            if folder.name not in wanted:
                self.release(folder.name)
                shutil.rmtree(folder)

    def release(self, folder: str, *, keep: bool = False) -> None:
        if not keep:
            self.living.discard(folder)
        if history := self._open.pop(folder, None):
            history.close()


def _size(path: Path) -> int:
    with contextlib.suppress(FileNotFoundError):
        return path.stat().st_size
    return 0
