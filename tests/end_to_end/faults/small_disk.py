"""A host whose state, VM disks and store are on a file system that can be made full."""

import contextlib
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

from tests.support.host import Host, running_host

ROOMY = 8 * 2**30


class HostOnSmallDisk(Host):
    def __init__(self, disk, log, lane, world):
        with mock.patch.object(tempfile, "tempdir", disk):
            super().__init__(lane, world)
        self._disk = disk
        self.paths.state.mkdir()
        self.paths.log.symlink_to(log)  # elsewhere, so that no error goes unseen

    def _resize(self, size):
        command = ["mount", f"-oremount,size={size}", self._disk]
        return subprocess.run(command, capture_output=True, check=False).returncode == 0

    def fill(self):
        """It shrinks to what it holds. That is refused if it has grown meanwhile."""
        assert any(self._resize(shutil.disk_usage(self._disk).used) for _ in range(1000))

    def free(self):
        assert self._resize(ROOMY)

    def close(self):
        self.free()
        if self.daemon and self.daemon.poll() is not None:
            self.start_daemon()  # which finds the VMs
        super().close()


@contextlib.contextmanager
def host_on_small_disk(lane):
    with tempfile.TemporaryDirectory() as folder:
        (disk := Path(folder, "disk")).mkdir()
        # First, because the daemon's world begins with a copy of our mounts.
        subprocess.run(["mount", "-t", "tmpfs", f"-osize={ROOMY}", "disk", disk], check=True)
        try:
            kind = functools.partial(HostOnSmallDisk, str(disk), Path(folder, "log"))
            with running_host(lane, kind=kind) as host:
                yield host
        finally:
            subprocess.run(["umount", "--lazy", disk], check=True)
