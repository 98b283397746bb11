"""Runs one action on copies of HOME/start, killing it one step later each time.

Copy N is left in HOME/N, and the last copy is that of the run which finished.
"""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

from space_kernels.snapshots import keys
from space_kernels.snapshots.retention import Policy
from space_kernels.snapshots.store import Changes, Whole
from tests.snapshots.support import Rig


def save(rig):
    parent = next(iter(rig.store.list()), None)
    source = Changes(rig.home / "next") if parent else Whole(rig.home / "next")
    rig.save(source, parent, name="next", meta=b"next", created=9)


ACTIONS = {
    "save": save,
    "prune": lambda rig: rig.store.prune(Policy(keep=1.5, quota=1), now=2, protected=()),
    "rotate": lambda rig: rig.store.rotate(),
    "switch": lambda rig: rig.store.rotate(keys.open_key("file:other", rig.home)),
}


def die_at(step):
    count = itertools.count()

    def guard(real):
        def call(*args, **kwargs):
            if next(count) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*args, **kwargs)

        return call

    for name in ("mkdir", "pwrite", "fsync", "link", "rename", "unlink", "rmdir"):
        setattr(os, name, guard(getattr(os, name)))


def main(home, action):
    for step in itertools.count():
        copy = home / str(step)
        # Hard links keep the holes of a diff, and the store never changes a file in place.
        shutil.copytree(home / "start", copy, copy_function=os.link)
        if (child := os.fork()) == 0:
            die_at(step)
            ACTIONS[action](Rig(copy))
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status != -signal.SIGKILL:
            sys.exit(status)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
