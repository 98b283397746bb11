"""The table of kernels that have snapshots, in SQLite."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from space_kernels.daemon.storage import formats
from space_kernels.daemon.storage.formats import Record
from space_kernels.errors import SpaceKernelsError

# An id can be used again, with another template, while named snapshots of its first life remain.
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS kernels (id TEXT PRIMARY KEY, ended INTEGER, record BLOB);
    CREATE TABLE IF NOT EXISTS pins (kernel TEXT, template TEXT, PRIMARY KEY (kernel, template));
"""


class Records:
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

    def all(self) -> list[Record]:
        if not self._path.exists():
            return []
        with self._transaction() as db:
            rows = db.execute("SELECT record FROM kernels").fetchall()
        return [formats.decode(data, Record) for (data,) in rows]

    def put(self, record: Record) -> None:
        row = (record.id, record.ended, formats.encode(record))
        with self._transaction() as db:
            db.execute("REPLACE INTO kernels VALUES (?, ?, ?)", row)
            db.execute("REPLACE INTO pins VALUES (?, ?)", (record.id, record.blueprint.template))

    def delete_if_ended(self, kernel_id: str) -> None:
        with self._transaction() as db:
            if db.execute("DELETE FROM kernels WHERE id = ? AND ended", (kernel_id,)).rowcount:
                db.execute("DELETE FROM pins WHERE kernel = ?", (kernel_id,))

    def templates(self) -> set[str]:
        with self._transaction() as db:
            return {template for (template,) in db.execute("SELECT template FROM pins")}
