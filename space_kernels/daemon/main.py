"""Runs the daemon, in the foreground or for a client that found none."""

import asyncio
import contextlib
import dataclasses
import fcntl
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable

from tornado import httpserver, netutil

from space_kernels.base.paths import Paths, private_folder
from space_kernels.base.revision import revision
from space_kernels.base.tasks import Job
from space_kernels.config.source import ConfigSource
from space_kernels.daemon.api.handlers import application
from space_kernels.daemon.api.transport import Api
from space_kernels.daemon.daemon import Daemon, Templates
from space_kernels.daemon.templates.templates import VmTemplates
from space_kernels.errors import SpaceKernelsError

_IDLE_SECONDS = 3600  # then the pools' memory is given back
_MOST_DESCRIPTORS = 16384  # Firecracker inherits this, and sizes a table by it
_MOST_FOR_ALL_USERS = 2**18  # the jailer gives Firecracker a limit of its own
_LARGEST_CALL = 2**22


def _tell_systemd(state: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(state.encode(), address.replace("@", "\0", address.startswith("@")))


def _listen(api: Api, stack: contextlib.ExitStack) -> None:
    paths = api.daemon.paths
    if api.monitoring and (monitor := api.daemon.config.current().system.monitor):
        try:
            stack.callback(api.monitoring.application().listen(monitor[1], monitor[0]).stop)
        except OSError as error:
            raise SpaceKernelsError(
                f"Cannot listen on port {monitor[1]}: {error.strerror}.", "Change system.monitor."
            ) from error
    for path, mode in ((paths.api_socket, 0o600), (paths.public_socket, 0o666)):
        if path:
            calls = application(api, public=path == paths.public_socket)
            server = httpserver.HTTPServer(calls, max_body_size=_LARGEST_CALL, body_timeout=60)
            server.add_socket(netutil.bind_unix_socket(str(path), mode, backlog=1024))
            stack.callback(path.unlink, missing_ok=True)
            stack.callback(server.stop)
            logging.info("Listening on %s", path)


async def _serve(
    paths: Paths, templates: Templates, idle_seconds: float | None, ready: Callable[[], None]
) -> None:
    api = Api(daemon := Daemon(paths, templates), idle_seconds)
    on_signal = asyncio.get_running_loop().add_signal_handler
    for number in (signal.SIGINT, signal.SIGTERM):
        on_signal(number, api.idle_exit.finished.set)
    await daemon.recover()
    with contextlib.ExitStack() as stack:
        _listen(api, stack)
        if paths.system:
            # A service's VMs end with it, so it tries to save them for as long as it is let.
            on_signal(signal.SIGTERM, (stopping := Job("Stopping", api.shut_down)).soon)
            stack.callback(stopping.cancel)
            daemon.warming.soon()
            _tell_systemd("READY=1")
        ready()
        await api.idle_exit.finished.wait()
    await daemon.close()


def _as_a_system_service(paths: Paths) -> Paths:
    if os.getuid():
        raise SpaceKernelsError(
            "A system daemon must run as root.", "Use sudo, or leave out --system."
        )
    os.umask(0o077)
    private_folder(paths.state)
    public = ConfigSource(paths).current().system.socket or paths.public_socket
    paths = dataclasses.replace(paths, public_socket=public)
    private_folder(paths.data)
    private_folder(paths.sockets, 0o711)
    return paths


def run_daemon(
    paths: Paths,
    templates: Templates = VmTemplates,
    *,
    on_demand: bool = False,
    ready: Callable[[], None] = lambda: None,
) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    most = min(hard, _MOST_FOR_ALL_USERS if paths.system else _MOST_DESCRIPTORS)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a VMM's core would be guest memory
    revision()  # now, so that it describes the code that is running
    paths = _as_a_system_service(paths) if paths.system else paths
    private_folder(paths.state)
    with paths.daemon_lock.open("a") as lock:
        try:
            # A client found nobody listening, so whoever holds the lock is on the way out.
            fcntl.flock(lock, fcntl.LOCK_EX | (0 if on_demand else fcntl.LOCK_NB))
        except BlockingIOError:
            raise SpaceKernelsError(
                "A daemon is already running.", "Stop it first: space-kernels daemon stop"
            ) from None
        private_folder(paths.api_socket.parent)
        idle_seconds = _IDLE_SECONDS if on_demand else None
        asyncio.run(_serve(paths, templates, idle_seconds, ready))
        with contextlib.suppress(OSError):
            paths.api_socket.parent.rmdir()


def _take_stdout() -> Callable[[], None]:
    """Returns what closes it. The client waits for that, so no child may inherit it."""
    awaited = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return lambda: os.close(awaited)


if __name__ == "__main__" and os.fork() == 0:  # the client is left no child to reap
    try:
        run_daemon(Paths.from_environment(), on_demand=True, ready=_take_stdout())
    except SpaceKernelsError as error:
        sys.exit(str(error))
