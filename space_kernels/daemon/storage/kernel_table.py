"""The table of kernels that have snapshots, in SQLite."""

import contextlib
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path

from space_kernels.daemon.storage import formats
from space_kernels.daemon.storage.formats import Record
from space_kernels.errors import SpaceKernelsError

# An id can be used again, with another template, while named snapshots of its first life remain.
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS kernels (id TEXT PRIMARY KEY, ended INTEGER, record BLOB);
    CREATE TABLE IF NOT EXISTS pins (kernel TEXT, template TEXT, PRIMARY KEY (kernel, template));
    CREATE TABLE IF NOT EXISTS forgotten (snapshot TEXT PRIMARY KEY);
"""


class KernelTable:
    """Each call blocks until its change is durable, and may come from any thread."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with contextlib.closing(sqlite3.connect(self._path, timeout=60)) as db, db:
                db.executescript(_SCHEMA)
                yield db
        except sqlite3.Error as error:
            raise SpaceKernelsError(
                f"Cannot use {self._path}: {error}.", "Check the disk and its free space."
            ) from error

    def _select(self, query: str) -> list[sqlite3.Row]:
        if not self._path.exists():
            return []
        with self._transaction() as db:
            return db.execute(query).fetchall()

    def read(self) -> tuple[list[Record], dict[str, SpaceKernelsError]]:
        """The records, and what is wrong with each living kernel's that cannot be read."""
        records, damaged = [], {}
        for id, ended, data in self._select("SELECT id, ended, CAST(record AS BLOB) FROM kernels"):
            try:
                records.append(formats.decode(data or b"", Record))
            except SpaceKernelsError as error:
                if not ended:
                    damaged[str(id)] = error
        return records, damaged

    def ended(self) -> set[str]:
        return {id for (id,) in self._select("SELECT id FROM kernels WHERE ended")}

    def templates(self) -> set[str]:
        return {template for (template,) in self._select("SELECT template FROM pins")}

    def forgotten(self) -> set[str]:
        """Snapshots that their user has deleted, and that a kernel may still need."""
        return {id for (id,) in self._select("SELECT snapshot FROM forgotten")}

    def forget(self, snapshot: str) -> None:
        with self._transaction() as db:
            db.execute("REPLACE INTO forgotten VALUES (?)", (snapshot,))

    def were_deleted(self, snapshots: Iterable[str]) -> None:
        with self._transaction() as db:
            db.executemany("DELETE FROM forgotten WHERE snapshot = ?", zip(snapshots))

    def put(self, *records: Record) -> None:
        """All of them, or none."""
        with self._transaction() as db:
            for each in records:
                row = (each.id, each.ended, formats.encode(each))
                db.execute("REPLACE INTO kernels VALUES (?, ?, ?)", row)
                db.execute("REPLACE INTO pins VALUES (?, ?)", (each.id, each.spec.template))

    def end_damaged(self, kernel_id: str) -> None:
        with self._transaction() as db:
            db.execute("UPDATE kernels SET ended = 1, record = NULL WHERE id = ?", (kernel_id,))

    def delete_if_ended(self, kernel_id: str) -> None:
        with self._transaction() as db:
            if db.execute("DELETE FROM kernels WHERE id = ? AND ended", (kernel_id,)).rowcount:
                db.execute("DELETE FROM pins WHERE kernel = ?", (kernel_id,))
