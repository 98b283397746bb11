"""Runs the daemon, in the foreground or for a client that found none."""

import asyncio
import contextlib
import fcntl
import logging
import os
import resource
import signal
import sys
from collections.abc import Callable

import zmq
from tornado import httpserver, netutil

from space_kernels.daemon.api import Activity, application
from space_kernels.daemon.networks import Networks
from space_kernels.daemon.service import Service, clear_vms
from space_kernels.daemon.templates import TemplateSource, VmTemplates
from space_kernels.errors import SpaceKernelsError
from space_kernels.paths import Paths, private_folder
from space_kernels.revision import revision

Templates = Callable[[Paths, Networks], TemplateSource]
_IDLE_SECONDS = 3600  # then the pools' memory is given back
_MOST_DESCRIPTORS = 16384  # Firecracker inherits this, and sizes a table by it


async def _serve(
    paths: Paths, templates: Templates, idle_seconds: float | None, ready: Callable[[], None]
) -> None:
    service = Service(paths, templates)
    service.recover()
    activity = Activity(idle_seconds, lambda: bool(service.kernels))
    server = httpserver.HTTPServer(application(service, activity), max_body_size=2**24)
    server.add_socket(netutil.bind_unix_socket(str(paths.api_socket)))
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, activity.finished.set)
    logging.info("Listening on %s", paths.api_socket)
    ready()
    await activity.finished.wait()
    server.stop()
    paths.api_socket.unlink(missing_ok=True)
    await service.close()


def run_daemon(
    paths: Paths,
    templates: Templates = VmTemplates,
    *,
    on_demand: bool = False,
    ready: Callable[[], None] = lambda: None,
) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, _MOST_DESCRIPTORS), hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a VMM's core would be guest memory
    zmq.Context.instance().max_sockets = _MOST_DESCRIPTORS
    revision()  # now, so that it describes the code that is running
    private_folder(paths.state)
    with paths.daemon_lock.open("a") as lock:
        try:
            # A client found nobody listening, so whoever holds the lock is on the way out.
            fcntl.flock(lock, fcntl.LOCK_EX | (0 if on_demand else fcntl.LOCK_NB))
        except BlockingIOError:
            raise SpaceKernelsError(
                "A daemon is already running.", "Stop it first: space-kernels daemon stop"
            ) from None
        idle_seconds = _IDLE_SECONDS if on_demand else None
        try:
            asyncio.run(_serve(paths, templates, idle_seconds, ready))
        finally:
            clear_vms(paths)
            with contextlib.suppress(OSError):
                paths.sockets.rmdir()


def _close_stdout() -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the client waits for this


if __name__ == "__main__" and os.fork() == 0:  # the client is left no child to reap
    try:
        run_daemon(Paths.from_environment(), on_demand=True, ready=_close_stdout)
    except SpaceKernelsError as error:
        sys.exit(str(error))
