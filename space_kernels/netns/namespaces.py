"""A network namespace for each kernel. It has no route out, so without its gateway it is dead."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from space_kernels.base import programs
from space_kernels.errors import SpaceKernelsError
from space_kernels.netns import apparmor

_HELPER_SECONDS = 120
_PACKAGES = {"nft": "nftables", "nsenter": "util-linux"}

_OFFLINE = "Profiles without network access still run."
_FAILURES = {
    "namespace": (
        "This user cannot make a network namespace",
        "Allow user namespaces: the sysctl user.max_user_namespaces must be above 0, and a "
        "container must permit unshare.",
    ),
    "apparmor": (
        "AppArmor keeps this user from making a network namespace",
        "Run `space-kernels admin`, and log in again.",
    ),
    "tap": (
        "This user cannot make a tap device with /dev/net/tun",
        "Run `sudo modprobe tun` and `sudo chmod 666 /dev/net/tun`, or start the container with "
        "--device /dev/net/tun.",
    ),
    "firewall": (
        "The firewall rules for a kernel did not load",
        "Run: sudo modprobe -a nf_tables nft_chain_nat nft_redir nft_ct nft_reject_ipv4.",
    ),
    "sockets": ("A kernel's network sockets cannot be made", "Raise the limit on open files."),
    "helper": ("The process that makes network namespaces stopped", "Try again."),
}


def _failure(step: str, why: str) -> SpaceKernelsError:
    if step == "namespace" and apparmor.restricts_namespaces():
        step = "apparmor"
    cause, fix = _FAILURES[step]
    first, _, rest = why.strip().partition("\n")
    return SpaceKernelsError(f"{cause}: {first}.", f"{fix} {_OFFLINE}", rest)


def _program(name: str) -> str:
    if path := programs.find(name):
        return str(path)
    raise SpaceKernelsError(
        f"A kernel's network needs the program {name}, which is not installed.",
        f"Install it with `sudo apt-get install {_PACKAGES[name]}`. {_OFFLINE}",
    )


class Namespace:
    """Start the VMM as `command_prefix + command`, with `pass_fds`."""

    def __init__(self, maker: "Namespaces", nsenter: str, fds: Sequence[int]) -> None:
        self._maker = maker
        self.listener, self.dns_socket = socket.socket(fileno=fds[0]), socket.socket(fileno=fds[1])
        self.listener.setblocking(False)
        self.dns_socket.setblocking(False)
        self.pass_fds = tuple(fds[2:])
        self.command_prefix = [nsenter, f"--net=/proc/self/fd/{fds[2]}"]
        if fds[3:]:
            self.command_prefix += [f"--user=/proc/self/fd/{fds[3]}", "--preserve-credentials"]
        self.command_prefix.append("--")

    async def new_socket(self) -> socket.socket:
        """A TCP socket that can reach the guest."""
        if not self.pass_fds:
            raise ConnectionAbortedError("the namespace is closed")
        (fd,) = await self._maker.ask({"op": "socket"}, self.pass_fds)
        made = socket.socket(fileno=fd)
        made.setblocking(False)
        return made

    def close(self) -> None:
        """Close its gateway first. The kernel frees the rest when the VMM has exited."""
        self.listener.close()
        self.dns_socket.close()
        fds, self.pass_fds = self.pass_fds, ()
        for fd in fds:
            os.close(fd)


def host_obstacle() -> SpaceKernelsError | None:
    """`Namespaces.obstacle`, for a caller that has no event loop."""

    async def probe() -> SpaceKernelsError | None:
        namespaces = Namespaces()
        try:
            return await namespaces.obstacle()
        finally:
            await namespaces.close()

    return asyncio.run(probe())


class Namespaces:
    """Talks to the helper from one thread, so that requests and replies stay in step."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "namespaces")
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._probe: asyncio.Task[SpaceKernelsError | None] | None = None

    async def obstacle(self) -> SpaceKernelsError | None:
        """What keeps this host from giving kernels a network, as found by trying it once."""
        self._probe = self._probe or asyncio.create_task(self._try())
        return await asyncio.shield(self._probe)

    async def create(self) -> Namespace:
        nsenter = _program("nsenter")
        request = {"op": "create", "nft": _program("nft")}
        return Namespace(self, nsenter, await self.ask(request))

    async def adopt(self, pid: int) -> Namespace:
        """The one that a process is in. Whoever listened there before must be gone."""
        nsenter = _program("nsenter")
        with contextlib.ExitStack() as undo:
            handles = []
            for kind in ("net", "user"):
                if not os.path.samefile(f"/proc/{pid}/ns/{kind}", f"/proc/self/ns/{kind}"):
                    handles.append(os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY))
                    undo.callback(os.close, handles[-1])
                elif kind == "net":
                    raise OSError("it has no network namespace of its own")
            listeners = await self.ask({"op": "listen"}, handles)
            undo.pop_all()
        return Namespace(self, nsenter, [*listeners, *handles])

    async def _try(self) -> SpaceKernelsError | None:
        try:
            (await self.create()).close()
        except SpaceKernelsError as error:
            return error
        return None

    async def ask(self, request: object, fds: Sequence[int] = ()) -> list[int]:
        # Copies, as the caller may close its own before the thread gets to them.
        job = self._thread.submit(self._ask, request, [os.dup(fd) for fd in fds])
        try:
            return await asyncio.shield(asyncio.wrap_future(job))
        except asyncio.CancelledError:
            job.add_done_callback(_discard)
            raise

    async def close(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._stop))

    def _ask(self, request: object, fds: list[int]) -> list[int]:
        try:
            channel = self._channel()
            socket.send_fds(channel, [json.dumps(request).encode()], fds)
            reply, made, _, _ = socket.recv_fds(channel, 65536, 4)
            if not reply:
                raise ConnectionResetError("it gave no answer")
        except OSError as error:
            self._stop()
            raise _failure("helper", str(error)) from error
        finally:
            for fd in fds:
                os.close(fd)
        for fd in made:
            os.set_inheritable(fd, False)
        if failure := json.loads(reply):
            raise _failure(*failure)
        return made

    def _channel(self) -> socket.socket:
        if self._running is None or self._running[0].poll() is not None:
            self._stop()
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                command = [sys.executable, "-P", "-m", "space_kernels.netns.helper"]
                process = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)
            ours.settimeout(_HELPER_SECONDS)
            self._running = process, ours
        return self._running[1]

    def _stop(self) -> None:
        if self._running:
            process, channel = self._running
            self._running = None
            channel.close()
            process.kill()
            process.wait()


def _discard(job: Future[list[int]]) -> None:
    if not job.exception():
        for fd in job.result():
            os.close(fd)
