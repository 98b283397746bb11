"""Shows the host's folders in the guest, each at its own path.

A mount begins at the first directory that would exist only to lead to a folder. The host refuses
writes there, so nothing that was meant for the host can end up on the guest's disk.
"""

import contextlib
import functools
import os
import stat
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path, PurePath

from guest.loop import Loop
from guest.mount.beside import Beside, data_directories
from guest.mount.lookout import Lookout
from guest.mount.protocol import READAHEAD
from guest.mount.session import FuseSession, mount_options
from guest.mount.traces import Traces
from guest.mounting import MS_NODEV, MS_NOSUID, bind, mount, unmount

_HOME = "/root"
_TEMPORARY = ("/tmp", "/var/tmp")
_GUESTS_OWN = (_HOME, *_TEMPORARY)


def _is_within(path: str, folder: str) -> bool:
    return (path + "/").startswith(folder + "/")


def top_of(folder: str, is_vacant: Callable[[str], bool]) -> str:
    """Where the mount that shows a folder begins."""
    path = ""
    for name in folder.split("/")[1:]:
        path += "/" + name
        if is_vacant(path) and not (path in _GUESTS_OWN or path.startswith(_HOME + "/.")):
            break
    return path


class Folders:
    """Nothing here may touch a path within a mount: the agent would wait for itself."""

    def __init__(
        self, loop: Loop, session: FuseSession, root: str, processes: Callable[[], Iterable[str]]
    ) -> None:
        self._loop, self._session, self._root = loop, session, root
        self._tops: dict[str, tuple[int, list[str]]] = {}  # its device, and directories made for it
        self._links: dict[str, str] = {}
        self._git_ignore = ""
        self._lookout, self._beside, self._traces = Lookout(processes), Beside(root), Traces()
        loop.watch(self._lookout.fd, self._tell_mappings)
        loop.watch(self._traces.fd, self._tell_traces)
        loop.watch(self._beside.fd, self._tell_writes)
        for directory in data_directories(root):
            self._beside.watch(directory)
        self._unused = [self._new_mount()]

    def show(
        self, roots: Sequence[str], links: Mapping[str, str], git_ignore: str, draft: str = ""
    ) -> None:
        """Shows just these. `links` go in the guest's home, by paths relative to it."""
        for top in sorted(self._tops):
            if not (any(_is_within(root, top) for root in roots) or self._is_covered(top)):
                self._unbind(top)
        is_first = not self._tops
        for root in sorted(roots):
            if not any(_is_within(root, top) for top in self._tops):
                self._bind(top_of(root, functools.partial(self._is_vacant, is_first)))
        self._session.show(map(os.fsencode, roots), os.fsencode(draft))
        if links != self._links:
            self._link(links)
        if git_ignore != self._git_ignore and (file := self._in_home(".config/git/ignore")):
            with contextlib.suppress(OSError):
                file.parent.mkdir(parents=True, exist_ok=True)
                file.unlink(missing_ok=True)
                file.write_bytes(os.fsencode(git_ignore))
                self._git_ignore = git_ignore

    def _tell_mappings(self) -> None:
        for path in self._lookout.take():
            if self._tops:
                self._session.tell(b"mapped", path.removeprefix(self._root.encode()))

    def _tell_traces(self) -> None:
        uses = self._traces.take()
        if self._tops:
            if uses.has_mapped:
                self._lookout.stir()
            if uses.has_watched:
                self._session.tell(b"watched", b"")
            for inode in uses.locked_directories:
                self._session.tell_of_directory_lock(inode)

    def _tell_writes(self) -> None:
        ours = (*self._tops, *(f"{_HOME}/{name}" for name in self._links))
        # The user hears of one in each directory, so the rest need no call.
        written = {
            os.path.dirname(path): path
            for path in self._beside.take()
            if self._tops and not any(_is_within(each, path) for each in ours)
        }
        for path in written.values():
            self._session.tell(b"beside", os.fsencode(path))

    def _is_covered(self, path: str) -> bool:
        return any(_is_within(os.path.dirname(path), top) for top in self._tops)

    def _is_vacant(self, may_follow_links: bool, path: str) -> bool:
        try:
            mode = os.lstat(self._root + path).st_mode
        except FileNotFoundError:
            return True
        if stat.S_ISLNK(mode) and not may_follow_links:
            raise OSError(f"{path} is a symbolic link in the kernel")
        with os.scandir(self._root + path) as entries:
            return not stat.S_ISLNK(mode) and next(entries, None) is None

    def _new_mount(self) -> int:
        device = os.open("/dev/fuse", os.O_RDWR | os.O_NONBLOCK)
        place = f"/mnt/folders/{device}"
        mount("workspace", place, "fuse", mount_options(device), MS_NOSUID | MS_NODEV)
        # INIT can only lower the readahead, from 128 KiB.
        mounts = map(bytes.split, Path("/proc/self/mountinfo").read_bytes().splitlines())
        number = {fields[4]: fields[2] for fields in mounts}[place.encode()].decode()
        Path("/sys/class/bdi", number, "read_ahead_kb").write_text(str(READAHEAD >> 10))
        self._traces.follow(int(number.partition(":")[2]))
        self._session.point(device, b"")
        self._loop.watch(device, functools.partial(self._session.on_readable, device))
        return device

    def _bind(self, top: str) -> None:
        made, missing = [], self._root + top
        while not os.path.lexists(missing):
            made.append(missing)
            missing = os.path.dirname(missing)
        self._unused = self._unused or [self._new_mount()]
        self._session.point(self._unused[-1], os.fsencode(top))
        bind(f"/mnt/folders/{self._unused[-1]}", self._root + top)
        self._tops[top] = self._unused.pop(), made
        while top := top.rpartition("/")[0]:
            if top not in _TEMPORARY:
                self._beside.watch(top)

    def _unbind(self, top: str) -> None:
        device, made = self._tops.pop(top)
        unmount(self._root + top)
        self._unused.append(device)
        with contextlib.suppress(OSError):
            for directory in made:
                os.rmdir(directory)

    def _in_home(self, name: str) -> Path | None:
        """None if the way there could lead into a mount."""
        path = PurePath(_HOME, name)
        for each in (*reversed(path.parents), path):
            if str(each) in self._tops or (each != path and os.path.islink(f"{self._root}{each}")):
                return None
        return Path(self._root + str(path))

    def _link(self, links: Mapping[str, str]) -> None:
        """What the user has put in a link's place stays."""
        for name in self._links:
            if (link := self._in_home(name)) and link.is_symlink():
                link.unlink()
        for name, target in links.items():
            if link := self._in_home(name):
                with contextlib.suppress(OSError):
                    link.rmdir()
                with contextlib.suppress(OSError):
                    link.parent.mkdir(parents=True, exist_ok=True)
                    link.symlink_to(target)
        self._links = dict(links)
