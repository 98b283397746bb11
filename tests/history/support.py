"""A folder, a kernel that is only its calls, and random changes."""

import contextlib
import itertools
import os
import stat

from space_kernels.history import timeline
from space_kernels.history.events import BLOCK, Cause, Ran
from space_kernels.history.history import History
from space_kernels.history.recorder import Recorder
from space_kernels.history.rewind import rewind
from space_kernels.snapshots.sealing import Cipher
from space_kernels.workspace import calls
from space_kernels.workspace.calls import pack
from space_kernels.workspace.host.shares import Share
from space_kernels.workspace.host.view import View

FILE, DIRECTORY, LINK = stat.S_IFREG | 0o644, stat.S_IFDIR | 0o755, stat.S_IFLNK | 0o777
CIPHER = Cipher(bytes(32))
_times = itertools.count(10**18, 10**9)


def view_of(root, *, writable=True):
    return View([Share(str(root), writable, (), ())])


def tree(root, *, times=False):
    """Each entry's mode, and a file's content."""
    found = {}
    for path in root.rglob("*"):
        status = path.lstat()
        content = path.read_bytes() if stat.S_ISREG(status.st_mode) else None
        is_timed = times and content is not None and path.name != ".gitignore"
        found[str(path.relative_to(root))] = status.st_mode, content, status.st_mtime_ns * is_timed
    return found


def host_writes(path, data):
    """With a time of its own, as a person is slower than a tick of the clock."""
    path.write_bytes(data)
    os.utime(path, ns=(next(_times),) * 2)


def random_call(chance, root, names=("a", "b", "c", ".d"), *, moves=True, links=True):
    def path():
        depth = chance.choice([1, 1, 2, 2, 3]) if moves else 1
        return os.fsencode("/".join([str(root), *chance.choices(names, k=depth)]))

    offset = chance.choice([0, 3, BLOCK - 2, BLOCK, 3 * BLOCK + 1])
    data = chance.randbytes(chance.choice([1, 10, BLOCK + 5]))
    choices = [
        *[pack(calls.MAKE, path(), b"", calls.EXCLUSIVE, FILE)] * 2,
        *[pack(calls.WRITE, path(), data, offset=offset)] * 3,
        pack(calls.MAKE, path(), b"", calls.RESIZE, FILE),
        pack(calls.WRITE, path(), data, calls.APPEND),
        pack(calls.OPEN, path(), b"", calls.RESIZE, os.W_OK),
        pack(calls.CHANGE, path(), b"", calls.RESIZE, size=offset),
        pack(calls.CHANGE, path(), b"", calls.SET_MODE, chance.choice([0o700, 0o755])),
        pack(calls.UNLINK, path()),
    ]
    if moves:
        choices += [pack(calls.MAKE, path(), b"", calls.EXCLUSIVE, DIRECTORY)] * 2
        choices += [pack(calls.RMDIR, path()), *[pack(calls.RENAME, path(), path())] * 3]
        choices += [pack(calls.MAKE, path(), b"target", calls.EXCLUSIVE, LINK)]
        choices += [pack(calls.LINK, path(), path())] * links
    return chance.choice(choices)


class Rig:
    def __init__(self, home, limit=2**26):
        self.root, self.folder, self._limit = home / "work", home / "history", limit
        self.root.mkdir()
        self.view, self.notices, self.snapshots = view_of(self.root), [], set()
        self._taken = itertools.count(1.0)
        self.history = History(self.folder, CIPHER, limit)
        self.recorder = Recorder(self.view, lambda: self.history)

    def reopen(self):
        """As the next daemon does."""
        self.history.close()
        self.history = History(self.folder, CIPHER, self._limit)

    def close(self):
        self.history.close()
        self.view.close()

    def send(self, call):
        reply, notices = self.recorder.handle([*call, b""])
        self.notices += notices
        return reply

    def do(self, operation, name, data=b"", **fields):
        data = os.fsencode(self.root / data) if isinstance(data, str) else data
        assert self.send(pack(operation, os.fsencode(self.root / name), data, **fields))[0] == b""

    def save(self, name, data):
        self.do(calls.MAKE, name, flags=calls.RESIZE, mode=FILE)
        self.do(calls.WRITE, name, data)

    def point(self):
        self.snapshots.add(taken := next(self._taken))
        self.history.begin(taken, True, Cause.SNAPSHOT, None)
        return self.history.outlines()[-1]

    def begin_cell(self, line="cell"):
        self.history.current.add(Ran(line, line, 0.0, None))

    def go_to(self, target, cause=Cause.ROLLBACK_WITH_FILES, notebook=None):
        self.point()
        return self.finish(target, cause, notebook=notebook)

    def finish(self, target, cause, server=None, notebook=None):
        def is_notebook(path):
            return path == os.fsencode(self.root / (notebook or "none"))

        report = rewind(self.history, server or self.view, target.number, is_notebook)
        self.history.begin(target.start.taken, True, cause, target.number)
        return report

    def to_undo(self):
        step = next(timeline.steps(self.history.outlines(), self.snapshots), None)
        return step and step.point

    def to_redo(self):
        return next(reversed(timeline.to_redo(self.history.outlines())), None)

    def undo(self, **options):
        return self.go_to(self.to_undo(), Cause.UNDO, **options)

    def left(self, report):
        return {os.path.relpath(os.fsdecode(p), self.root): why for p, why in report.left.items()}


@contextlib.contextmanager
def rigged(home, **options):
    with contextlib.closing(Rig(home, **options)) as rig:
        yield rig
