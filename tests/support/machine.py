"""A Linux host of a test's own, with its own users, processes, system folders and network.

It is made of namespaces, so the product runs at its real paths and ports, and nothing is added to
the real host. Whatever `call`, `run` and `start` do happens inside, and ends with the machine.
"""

import contextlib
import ctypes
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from space_kernels.base import files, programs
from tests.support.cache import CACHE, link_images
from tests.support.host import SMALL
from tests.support.notebook import PATIENCE
from tests.support.reach import OPEN_THE_WAY

INSTALLED = "/opt/space-kernels"
SMALL_PROFILES = "".join(
    f'[profiles.{name}]\n{SMALL}pool = 0\ncheckpoint_every = "off"\n'
    for name in ("python", "python-pip")
)
_TEMPLATES = "templates/" + "[0-9a-f]" * 16
_CLONE_NEWNS, _CLONE_NEWPID, _CLONE_NEWNET = 0x20000, 0x20000000, 0x40000000
# Process 1 reaps orphans, and takes every other process with it when the test's pipe closes.
_INIT = "import signal, sys; signal.signal(signal.SIGCHLD, signal.SIG_IGN); sys.stdin.read()"


def _unshare(flags):
    if ctypes.CDLL(None, use_errno=True).unshare(flags):
        raise OSError(ctypes.get_errno(), "Run this as root, or through scripts/as-root")


class Machine(contextlib.ExitStack):
    def __init__(self, *, offline=True):
        """An `offline` machine has only a loopback of its own."""
        super().__init__()
        self.env = {"PATH": f"{INSTALLED}/bin:/usr/bin:/bin:/usr/sbin:/sbin", "LANG": "C.UTF-8"}
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="sk-")))
        self.folder.chmod(0o755)
        self._thread = self.enter_context(ThreadPoolExecutor(1))
        self._started, self._uids = [], {}
        self.call(_unshare, _CLONE_NEWNS | _CLONE_NEWPID | _CLONE_NEWNET * offline)
        self._init = self.call(subprocess.Popen, [sys.executable, "-c", _INIT], stdin=-1)
        self.pid = self._init.pid
        self.callback(self._power_off)
        self.run("mount", "--make-rprivate", "/")
        self.run("mount", "-t", "proc", "proc", "/proc")
        self._replace_system_folders()
        self.run("sh", "-ec", OPEN_THE_WAY)
        self.run("ln", "-sfT", sys.prefix, INSTALLED)
        if offline:
            self.run("mount", "-t", "tmpfs", "-o", "mode=755", "run", "/run")
            self.run(programs.require("ip"), "link", "set", "lo", "up")
            self.write("/etc/hosts", "127.0.0.1 localhost\n")

    def _power_off(self):
        self._init.stdin.close()
        for process in (*self._started, self._init):  # process 1 outlasts any that is unreaped
            process.wait()
        for log in self.folder.glob("*.log"):
            print(f"{log.name}:\n{log.read_text(errors='replace')[-20000:]}")  # shown on a failure

    def _replace_system_folders(self):
        names = {path: Path(path).read_text() for path in ("/etc/hosts", "/etc/resolv.conf")}
        layers = self.folder / "layers"
        self.run("mount", "--mkdir", "-t", "tmpfs", "layers", layers)
        for number, folder in enumerate(("/etc", "/opt", "/usr/local", "/var/lib")):
            upper, work = layers / f"upper-{number}", layers / f"work-{number}"
            self.run("mkdir", upper, work)
            options = f"lowerdir={folder},upperdir={upper},workdir={work}"
            self.run("mount", "-t", "overlay", "-o", options, "overlay", folder)
        for path, text in names.items():  # in a container, each is a mount that is now covered
            self.write(path, text)
        self.write("/etc/passwd", "root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n")
        self.write("/etc/group", "root:x:0:\nnogroup:x:65534:\n")
        self.write("/etc/shadow", "", 0o600)
        self.write("/etc/subuid", "")

    def call(self, function, /, *arguments, **keywords):
        return self._thread.submit(function, *arguments, **keywords).result()

    def _options(self, user, env):
        options = {"env": self.env | (env or {}), "cwd": "/", "stdin": subprocess.DEVNULL}
        if user:
            uid, home = self._uids[user], str(self.home(user))
            options["env"] = {"HOME": home, "USER": user} | options["env"]
            options |= {"user": uid, "group": uid, "extra_groups": [], "cwd": home}
        return options

    def run(self, *command, user=None, env=None, check=True):
        options = self._options(user, env)
        done = self.call(subprocess.run, command, capture_output=True, text=True, **options)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def start(self, name, *command, env=None):
        """Its output goes to the log called `name`."""
        with self.log(name).open("ab") as log:
            options = self._options(None, env) | {"stdout": log, "stderr": log}
            self._started.append(self.call(subprocess.Popen, command, **options))
        return self._started[-1]

    def log(self, name):
        return self.folder / f"{name}.log"

    def wait_for(self, log, pattern, *, writer, count=1):
        """The `count`th line of the file that matches. It fails if the process `writer` exits."""
        follow = ["timeout", str(PATIENCE), "tail", "-n+1", "-F", "-s.2", log]
        # A process that has exited counts as alive until it is reaped.
        threading.Thread(target=writer.wait, daemon=True).start()
        with subprocess.Popen([*follow, f"--pid={writer.pid}"], stdout=subprocess.PIPE) as tail:
            try:
                for line in tail.stdout:
                    count -= bool(match := re.search(pattern, line.decode(errors="replace")))
                    if not count:
                        return match
            finally:
                tail.terminate()
        raise AssertionError(f"{log} never said {pattern!r}")

    def write(self, path, text, mode=0o644):
        def write(file):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.unlink(missing_ok=True)
            file.write_text(text)
            file.chmod(mode)

        self.call(write, Path(path))

    def read(self, path):
        return self.call(Path(path).read_text)

    def append(self, path, line, mode=0o644):
        self.write(path, f"{self.read(path)}{line}\n", mode)

    def home(self, user):
        return self.folder / "home" / user

    def add_user(self, name, uid):
        self._uids[name] = uid
        self.append("/etc/passwd", f"{name}:x:{uid}:{uid}::{self.home(name)}:/bin/sh")
        self.append("/etc/group", f"{name}:x:{uid}:")
        self.home(name).mkdir(0o700, parents=True)
        os.chown(self.home(name), uid, uid)

    def state_folder(self, name):
        """To be /var/lib/space-kernels. It has the images, and any templates that are built."""
        state, kept = self.folder / name, CACHE / "machine"
        link_images(state / "data/images")
        for data in (CACHE / "qemu", kept):
            _link_templates(data, state / "data")

        @self.callback
        def keep_templates():
            if any(state.glob(f"data/{_TEMPLATES}")):
                shutil.rmtree(kept, ignore_errors=True)
                _link_templates(state / "data", kept)

        return state


def _link_templates(source, target):
    """With the authority, which a template trusts and so is named after."""
    for folder in (*source.glob("authority"), *source.glob(_TEMPLATES)):
        if not (copy := target / folder.relative_to(source)).exists():
            shutil.copytree(folder, copy, copy_function=lambda a, b: files.link_or_copy(Path(a), b))
