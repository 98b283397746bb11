"""What the snapshot tests share."""

import os
import random
import tempfile
from pathlib import Path

from space_kernels.snapshots import keys
from space_kernels.snapshots.layout import PAGE
from space_kernels.snapshots.store import Changes, Store, Whole

MIB = 1 << 20


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


class Rig:
    """A store in `home`/store under the key file `home`/key, whose snapshots have one file."""

    def __init__(self, home, spec="file:key"):
        self.home, self.folder = home, home / "store"
        self.store = Store(self.folder, keys.open_key(spec, home))
        if spec == "file:key" and self.store.is_new() and not (home / "key").exists():
            keys.generate_key_file(home / "key")

    def sparse(self, size, writes):
        """Makes a file with data at the given page numbers, and holes elsewhere."""
        fd, path = tempfile.mkstemp(dir=self.home)
        for page, data in writes.items():
            os.pwrite(fd, data, page * PAGE)
        os.ftruncate(fd, size)
        os.close(fd)
        return Path(path)

    def save(self, source, parent=None, *, kernel="k", name=None, meta=b"", created=0.0):
        return self.store.save(
            kernel=kernel,
            name=name,
            meta=meta,
            files={"memory": source},
            parent=parent and parent.id,
            created=created,
        )

    def whole(self, data, **fields):
        return self.save(Whole(self.sparse(len(data), {0: data})), **fields)

    def diff(self, parent, size, writes, **fields):
        return self.save(Changes(self.sparse(size, writes)), parent, **fields)

    def read(self, summary):
        target = self.sparse(0, {})
        try:
            self.store.restore(summary.id, "memory", target)
            return target.read_bytes()
        finally:
            target.unlink()

    def objects(self, kind):
        return sorted((self.folder / kind).iterdir())

    def contents(self):
        return {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}
