"""A Python that has only imported, and that forks the first kernel and one at each restart.

No cell ever runs in it. A fork that finds a change to anything that those imports depended on
becomes a new Python instead. Like the launcher, this file runs alone, on the image's Python.
"""

from __future__ import annotations

import array
import builtins
import contextlib
import gc
import glob
import importlib
import inspect
import os
import signal
import site
import socket
import stat
import sys
import threading
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import NoReturn

# ipykernel imports these as it starts.
_LATER = (
    "ipykernel.kernelapp",
    "ipykernel.debugger",
    "IPython.core.completerlib",
    "IPython.core.debugger",
    "IPython.core.oinspect",
    "IPython.extensions.storemagic",
    "sqlite3",
    "tornado.platform.asyncio",
)
_INLINE_BACKEND = "module://matplotlib_inline.backend_inline"


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    # A directory's size changes when the overlay copies it up.
    return found.st_mtime_ns, 0 if stat.S_ISDIR(found.st_mode) else found.st_size


def _matching(folders: Iterable[str], *patterns: str) -> list[str]:
    pairs = ((glob.escape(folder), pattern) for folder in folders for pattern in patterns)
    return sorted(path for pair in pairs for path in glob.glob(os.path.join(*pair)))


def _startup_files() -> list[str]:
    """Code that IPython runs as it starts. It expects to come before any library's import."""
    application = sys.modules["IPython.core.application"]
    own = os.path.expanduser(os.environ.get("IPYTHONDIR") or "~/.ipython")
    folders = [f"{own}/profile_default", *application.ENV_CONFIG_DIRS]
    found = _matching([*folders, *application.SYSTEM_CONFIG_DIRS], "*_config.*", "startup/*py")
    return [*found, *filter(None, [os.environ.get("PYTHONSTARTUP")])]


def _files_read() -> list[str]:
    """With their folders, whose times show what was added or removed."""
    modules = (inspect.getattr_static(each, "__file__", None) for each in sys.modules.values())
    files = {file for file in modules if isinstance(file, str)}
    files |= {os.path.dirname(file) for file in files}
    files.discard(os.path.dirname(__file__))  # the kernel's sockets are there too
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        files.update(line[line.index("/") : -1] for line in maps if ".so" in line)
    files.update(sys.path, _matching(sys.path, "*.pth"))
    files.update((sys.executable, f"{sys.prefix}/pyvenv.cfg", site.getusersitepackages()))
    if matplotlib := sys.modules.get("matplotlib"):
        folders = [
            matplotlib.get_configdir(),
            matplotlib.get_cachedir(),
            matplotlib.get_data_path(),
        ]
        files.update(folders, _matching(folders, "*", "stylelib/*"))
    return sorted(files)


class Standby:
    def __init__(self, mark: str) -> None:
        """A kernel makes the file `mark` once it has promised a restart with nothing preloaded."""
        self._environ, self._pid, self._mark = dict(os.environ), os.getpid(), mark
        for name in _LATER:
            with contextlib.suppress(ImportError):  # any version may be there
                importlib.import_module(name)
        self._startup_files = _startup_files()
        self.may_preload = not self._startup_files
        self._stamps: dict[str, tuple[int, int] | None] = {}

    @contextlib.contextmanager
    def as_in_a_kernel(self) -> Iterator[None]:
        """On import, pandas asks whether it is in a notebook, and matplotlib reads the backend."""
        vars(builtins)["get_ipython"] = lambda: SimpleNamespace(kernel=None)
        os.environ["MPLBACKEND"] = os.environ.get("MPLBACKEND") or _INLINE_BACKEND
        yield
        del vars(builtins)["get_ipython"]
        if getattr(sys.modules.get("matplotlib.pyplot"), "_backend_mod", None):
            raise RuntimeError("this matplotlib sets up its backend on import, with no kernel")

    def _is_current(self) -> bool:
        return _startup_files() == self._startup_files and all(
            _stamp(path) == stamp for path, stamp in self._stamps.items()
        )

    def serve(self, line: socket.socket) -> socket.socket:
        """Returns only in a fork that is to be a kernel, with that kernel's line to the agent."""
        self._stamps = {path: _stamp(path) for path in (*_files_read(), self._mark)}
        gc.collect()
        gc.freeze()  # or a fork's collector would copy every page
        line.send(b"{}")
        while True:
            descriptors = array.array("i")
            command, rights, _, _ = line.recvmsg(2**17, socket.CMSG_SPACE(8))
            if not command:
                os._exit(0)
            descriptors.frombytes(rights[0][2])
            if _fork_orphan():
                break
            for each in descriptors:
                os.close(each)
        output, kernels_line = descriptors
        os.setsid()
        vars(threading.main_thread())["_native_id"] = os.getpid()  # older Pythons keep the parent's
        with line:
            line.send(b"%d" % os.getpid())
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        if not self._is_current():
            self._start_anew(command.split(b"\0"), kernels_line)
        return socket.socket(fileno=kernels_line)

    def _start_anew(self, argv: list[bytes], line: int) -> NoReturn:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGKILL)
        ours = {"SPACE_LAUNCHER_FD": str(line), "SPACE_PRELOAD_MARK": self._mark}
        os.execvpe(argv[0], argv, {**self._environ, **ours})


def _fork_orphan() -> bool:
    """True in the new process. The agent inherits it, and so learns how it ends."""
    if middle := os.fork():
        if os.waitpid(middle, 0)[1]:
            os._exit(1)
        return False
    if os.fork():
        os._exit(0)
    return True
