"""The machine under the agent, which is process 1. The kernel lives in the image's root."""

import contextlib
import fcntl
import os
import select
import shutil
import socket
import struct
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from guest import loopback, time_zone, trust
from guest.disk import Disk
from guest.folders import Folders
from guest.freed_memory import FreedMemory
from guest.loop import Loop
from guest.mount.session import FuseSession
from guest.mounting import MS_NOATIME, MS_RDONLY, TRACING, bind, mount

ROOT = "/mnt/root"
DISK = "/mnt/disk"
_CGROUP = Path("/sys/fs/cgroup/kernel")
_RUNNING, _STANDBY = _CGROUP / "running", _CGROUP / "standby"
_AGENT_MEMORY = 48 * 2**20
_MOST_TASKS = 4096
_RNDADDENTROPY, _RNDRESEEDCRNG = 0x40085203, 0x5207
_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"


def _ip(*words: str) -> None:
    """The one on the agent's disk, since the image need not have any."""
    done = subprocess.run(["/usr/bin/busybox", "ip", *words], capture_output=True, text=True)
    if done.returncode:
        raise OSError(done.stderr.strip())


def _replace_in_image(path: str, text: str) -> None:
    file = Path(ROOT + path)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.unlink(missing_ok=True)
    file.write_text(text)


def _mount_everything() -> None:
    mount("proc", "/proc", "proc")
    mount("sys", "/sys", "sysfs")
    mount("cgroup", "/sys/fs/cgroup", "cgroup2")
    mount("pts", "/dev/pts", "devpts", "ptmxmode=666")
    mount("shm", "/dev/shm", "tmpfs", "mode=1777")
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        os.symlink(f"/proc/self/fd/{number}", f"/dev/{name}")
    os.symlink("/proc/self/fd", "/dev/fd")

    mount("mnt", "/mnt", "tmpfs")
    mount("tracing", str(TRACING), "tracefs")
    for option in ("context-info", "record-cmd"):  # the second would slow every switch of task
        (TRACING / "options" / option).write_text("0")
    mount("/dev/vdb", "/mnt/image", "squashfs", flags=MS_RDONLY)
    mount("/dev/vdc", DISK, "ext4", "noinit_itable,no_prefetch_block_bitmaps", MS_NOATIME)
    os.mkdir(f"{DISK}/root")
    os.mkdir(f"{DISK}/work")
    layers = f"lowerdir=/mnt/image,upperdir={DISK}/root,workdir={DISK}/work,redirect_dir=on"
    mount("root", ROOT, "overlay", layers, MS_NOATIME)
    # An OCI image leaves these to its runtime, and may make them links.
    _replace_in_image("/etc/hosts", "127.0.0.1 localhost space\n::1 localhost\n")
    _replace_in_image("/etc/hostname", "space\n")
    os.makedirs(f"{ROOT}/root", exist_ok=True)
    os.makedirs(f"{ROOT}/tmp", exist_ok=True)
    for shared in ("/proc", "/sys", "/dev", "/run/space"):
        os.makedirs(shared, exist_ok=True)
        bind(shared, ROOT + shared)


def _place(pid: int, cgroup: Path) -> None:
    (cgroup / "cgroup.procs").write_text(str(pid))
    # When memory runs out, the standby is the first to go.
    Path(f"/proc/{pid}/oom_score_adj").write_text("1000" if cgroup == _STANDBY else "0")


def _enter_image(cgroup: Path) -> None:
    _place(os.getpid(), cgroup)
    os.setpriority(os.PRIO_PROCESS, 0, 0)
    os.chroot(ROOT)
    os.chdir("/")


class MicroVm:
    # Both have the same path for the agent and for the kernel.
    run_folder = Path("/run/space")
    launcher = run_folder / "launcher.py"

    def __init__(self) -> None:
        _mount_everything()
        self._zone: tuple[str, str] | None = None
        for name in (self.launcher.name, "preloaded.py", "standby.py"):
            shutil.copy(Path(__file__).with_name(name), self.run_folder)
        socket.sethostname("space")
        _ip("link", "set", "lo", "up")  # the debugger and forked children need it

        # The agent must still answer when a cell takes all the memory, processes or CPUs.
        (_CGROUP.parent / "cgroup.subtree_control").write_text("+memory +pids +cpu")
        _RUNNING.mkdir(parents=True)
        _STANDBY.mkdir()
        (_CGROUP / "cgroup.subtree_control").write_text("+memory")
        self.disk, self.freed_memory = Disk(DISK, _CGROUP), FreedMemory(_CGROUP)
        available = Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]
        for cgroup in (_CGROUP, _RUNNING):  # programs look for the limit in their own
            (cgroup / "memory.max").write_text(str(int(available) * 1024 - _AGENT_MEMORY))
        (_CGROUP / "pids.max").write_text(str(_MOST_TASKS))

    def spawn(
        self, argv: list[str], env: dict[str, str], output: int, keep: int, *, as_standby: bool
    ) -> subprocess.Popen[bytes]:
        """Start the kernel as a group leader, with `output` as its stdout and stderr."""
        return subprocess.Popen(
            argv,
            env=self.environment(env),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[keep],
            start_new_session=True,
            preexec_fn=lambda: _enter_image(_STANDBY if as_standby else _RUNNING),
        )

    def environment(self, env: dict[str, str]) -> dict[str, str]:
        return trust.with_variables({"HOME": "/root", "USER": "root", **env})

    def enter(self) -> None:
        """Take this process to where the kernel is, and under its limits."""
        _enter_image(_RUNNING)

    def take_as_kernel(self, pid: int) -> None:
        """For a fork of the standby."""
        with contextlib.suppress(ProcessLookupError):
            _place(pid, _RUNNING)

    def end_strays(self) -> None:
        """End whatever the last kernel left running."""
        (_RUNNING / "cgroup.kill").write_text("1")

    def watch_memory(self, loop: Loop, on_kill: Callable[[], None]) -> None:
        """Call `on_kill` when a process is killed for want of memory."""
        events = os.open(_RUNNING / "memory.events", os.O_RDONLY)
        seen = 0

        def check() -> None:
            nonlocal seen
            counts = dict(line.split() for line in os.pread(events, 4096, 0).splitlines())
            before, seen = seen, int(counts[b"oom_kill"])
            if seen > before:
                on_kill()

        check()  # the cgroup is new, and a file that was never read counts as changed
        loop.watch(events, check, select.EPOLLPRI)

    def open_folders(
        self, loop: Loop, send: Callable[[list[bytes]], None]
    ) -> tuple[FuseSession, Folders]:
        """Make the host's folders ready to be shown. `send` passes a call to the host."""
        session = FuseSession(send, Path(DISK, "spare"))
        processes = _RUNNING / "cgroup.procs"
        return session, Folders(loop, session, ROOT, lambda: processes.read_text().split())

    def join_network(
        self, loop: Loop, *, address: str, netmask: str, gateway: str, certificate: str, relay: int
    ) -> None:
        """The gateway is the resolver too, and `certificate` is that of its authority."""
        Path("/proc/sys/net/ipv6/conf/eth0/disable_ipv6").write_text("1")
        _ip("address", "add", f"{address}/{netmask}", "broadcast", "+", "dev", "eth0")
        _ip("link", "set", "eth0", "up")
        _ip("route", "add", "default", "via", gateway)
        loopback.serve(loop, address, relay)
        _replace_in_image("/etc/resolv.conf", f"nameserver {gateway}\n")
        bundle = Path(ROOT + _BUNDLE)
        roots = bundle.read_text(errors="replace") if bundle.exists() else ""
        _replace_in_image(_BUNDLE, f"{roots}\n{certificate}")
        trust.install(ROOT, f"{roots}\n{certificate}")
        # Here it survives update-ca-certificates.
        _replace_in_image("/usr/local/share/ca-certificates/space-kernels.crt", certificate)
        # It leads nowhere until the package index is allowed. An image's own settings come first.
        with contextlib.suppress(FileExistsError):
            os.makedirs(f"{ROOT}/etc/xdg/pip", exist_ok=True)
            os.symlink(self.run_folder / "pip.conf", f"{ROOT}/etc/xdg/pip/pip.conf")

    def set_clock(self, now: float) -> None:
        time.clock_settime(time.CLOCK_REALTIME, now)

    def set_zone(self, name: str, data: str) -> None:
        if (name, data) != self._zone:
            with contextlib.suppress(OSError):  # a full disk must not stop a restart
                time_zone.install(ROOT, name, bytes.fromhex(data))
                self._zone = name, data

    def add_entropy(self, entropy: bytes) -> None:
        with open("/dev/urandom", "wb", buffering=0) as pool:
            credited = struct.pack("ii", 8 * len(entropy), len(entropy)) + entropy
            fcntl.ioctl(pool, _RNDADDENTROPY, credited)
            fcntl.ioctl(pool, _RNDRESEEDCRNG)
