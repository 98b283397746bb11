"""Hosts that run the real daemon over the in-memory VMM, and the faults that can strike them."""

import asyncio
import contextlib
import functools
import gc
import inspect
import itertools
import logging
import multiprocessing
import os
import shutil
import signal
import socket
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from obstore.store import MemoryStore

from space_kernels.base.paths import Paths, private_folder
from space_kernels.client.daemon import Client
from space_kernels.config.settings import load_config
from space_kernels.daemon import main
from space_kernels.daemon.api import transport
from space_kernels.daemon.cluster import deadline
from space_kernels.daemon.storage.kernel_table import KernelTable
from space_kernels.daemon.users.permissions import Caller
from space_kernels.daemon.vm import adoption, restore
from space_kernels.errors import SpaceKernelsError, Unreachable
from space_kernels.protocol import calls
from space_kernels.snapshots import bucket, keys
from space_kernels.snapshots.catalog import Catalog
from space_kernels.vmm import choice
from space_kernels.vmm import host as real_host
from space_kernels.vmm.process import Process
from tests.simulation.loop import SimulatedLoop, SimulatedProcess, current_process
from tests.simulation.notebook import Notebook
from tests.simulation.vmm import MemoryVmm

PROFILE = '[profiles.python]\nmemory = "256m"\nworkspace = "none"\n'
QUIET = f'{PROFILE}pool = 0\ncheckpoint_every = "off"\nidle_suspend = "off"\n'
ON_S3 = 'snapshots = { store = "s3://kernels", key = "file:../key", lease = "30s" }\n'
_LONGEST_SECONDS = 10 * 86400


class Injected(Exception):
    """A failure of a kind that the daemon cannot have foreseen."""


class SimulatedClient(Client):
    """The name of its socket says whose call it is."""

    _numbers = itertools.count()

    def __init__(self, paths, uid=None, pid=None, token=""):
        super().__init__(paths)
        self._path = paths.public_socket if token else paths.api_socket
        self._uid, self._pid, self._token = uid or os.getuid(), pid or os.getpid(), token

    def _connect(self):
        connection = socket.socket(socket.AF_UNIX)
        connection.bind(f"\0{os.getpid()} {next(self._numbers)} {self._uid} {self._pid}")
        if connection.connect_ex(str(self._path)):
            connection.close()
            raise Unreachable("No daemon answers.", "Start one.")
        return connection


class Host:
    def __init__(self, world, paths):
        self._world, self.paths, self.client = world, paths, SimulatedClient(paths)
        self.name, self.daemon, self.ended = paths.config.name, None, None
        self.is_cut_off = False

    def configure(self, text):
        self.paths.config_file.write_text(text)

    async def start_daemon(self):
        """False if it was killed, or failed, before it was ready."""
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        self.daemon, self.ended = daemon, ended = SimulatedProcess(), loop.create_future()
        daemon.host = self
        ended.add_done_callback(lambda _: ready.set())

        async def serve():
            failure = None
            try:
                await main._serve(self.paths, self._world.vmm.templates, None, ready.set)
            except Exception as error:
                failure = error
            self._daemon_ended(failure)

        private_folder(self.paths.sockets)
        private_folder(self.paths.api_socket.parent)
        daemon.run(serve())
        await ready.wait()
        return not ended.done()

    def _daemon_ended(self, failure):
        daemon, self.daemon = self.daemon, None
        daemon.kill()
        for notebook in self._world.notebooks:
            if notebook.host is self:
                notebook.daemon_ended(self._world.loop.turns)
        self.ended.set_result(failure)

    def kill_daemon(self):
        if self.daemon:
            self._daemon_ended(None)

    async def terminate_daemon(self):
        """Gives the error with which it ended, if any."""
        if self.daemon:
            self.daemon.send_signal(signal.SIGTERM)
        return await asyncio.shield(self.ended)

    async def ask(self, call):
        return await self.client.async_ask(call)

    async def listed(self):
        return {each.id: each for each in await self.ask(calls.List())}

    def notebook(self, kernel_id=None, **caller):
        kernel_id = kernel_id or f"k{next(self._world.numbers):03}"
        notebook = Notebook(self, SimulatedClient(self.paths, **caller), kernel_id)
        self._world.notebooks.append(notebook)
        return notebook

    async def start(self, **options):
        return await self.notebook().start(**options)

    @property
    def machines(self):
        return [each for each in self._world.vmm.machines if self.paths.vms in each.folder.parents]


class World:
    def __init__(self, folder):
        self.folder, self.loop = folder, asyncio.get_running_loop()
        self.random, self.vmm = self.loop.random, MemoryVmm(self._vmm_step)
        self.notebooks, self.log, self.bucket = [], [], MemoryStore()
        self.numbers = itertools.count()
        # It is given the name of each step that can fail. It may raise, or give a delay.
        self.before_step = lambda name: None
        self.loop.before_job = lambda job: self.before_step(getattr(job, "__name__", "job"))
        keys.generate_key_file(folder / "key")
        self._replace_the_machine()
        handler = logging.Handler()
        handler.emit = self._emit
        logging.root.handlers, logging.root.level = [handler], logging.INFO

    def _emit(self, record):
        self.log.append(record)
        name = daemon.host.name if (daemon := current_process()) else ""
        print(f"{self.loop.time():.3f} {name} logs: {record.getMessage()}")

    def _replace_the_machine(self):
        def with_faults(method):
            def step(*arguments, **options):
                self.before_step(method.__name__)
                return method(*arguments, **options)

            return step

        def peer_of(connection):
            return Caller(None, *map(int, connection.getpeername().split()[2:]))

        def reach_bucket(server):
            if (daemon := current_process()) and daemon.host.is_cut_off:
                raise ConnectionRefusedError("no route to the bucket")
            return self.bucket

        choice.open_vmm, restore.jails_for = lambda *_: self.vmm, lambda *_: None
        Process.adopt, adoption.end_recorded_process = self.vmm.find, self.vmm.end
        deadline._fence, real_host.idle_seconds = lambda: self.vmm, self.loop.time
        bucket._Server.bulk = bucket._Server.quick = property(reach_bucket)
        KernelTable.put, Catalog.commit = with_faults(KernelTable.put), with_faults(Catalog.commit)
        transport.peer_of = peer_of

    async def _vmm_step(self, name):
        await asyncio.sleep(self.before_step(name) or self.random.uniform(0, 0.003))

    @contextlib.contextmanager
    def failing(self, step, error):
        def before_step(name):
            if name == step:
                raise error

        before, self.before_step = self.before_step, before_step
        try:
            yield
        finally:
            self.before_step = before

    async def host(self, config=QUIET, name="a", system=False):
        home = private_folder(self.folder / name)
        host = Host(self, Paths.for_system(home) if system else Paths.under(home))
        host.configure(config)
        private_folder(host.paths.state)
        profile = load_config(host.paths.config_file).profiles["python"]
        await self.vmm.make_template(host.paths, profile)
        assert await host.start_daemon(), host.ended.result()
        return host

    async def machine_of(self, notebook):
        pid = (await notebook.ask(calls.Describe)).pid
        return next(each for each in self.vmm.machines if each.pid == pid)

    def logged(self):
        return "\n".join(record.getMessage() for record in self.log)

    def surprises(self):
        """What the daemons logged of failures that no test injected."""
        errors = (record.exc_info and record.exc_info[1] for record in self.log)
        return [each for each in errors if each and not _is_injected(each)]


def _is_injected(error):
    return isinstance(error, Injected | OSError | SpaceKernelsError) and "injected" in str(error)


def _run(test, folder, options):
    async def run():
        world = World(Path(folder))
        async with asyncio.timeout(_LONGEST_SECONDS):
            await test(world, **options)
        for error in world.surprises():
            raise error

    gc.freeze()  # or each collection would copy all that the fork shares
    asyncio.set_event_loop(loop := SimulatedLoop(options.get("seed", 0)))
    loop.run_until_complete(run())


def simulated(test):
    """Runs an async test in a process of its own. Its first argument is a `World`."""

    @functools.wraps(test)
    def in_own_process(**options):
        global _waiting
        folder = tempfile.mkdtemp(prefix="sk-", dir="/dev/shm")
        _waiting = functools.partial(_run, test, folder, options)
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                pool.submit(_run_waiting).result()
        finally:
            shutil.rmtree(folder)

    parameters = list(inspect.signature(test).parameters.values())
    in_own_process.__signature__ = inspect.Signature(parameters[1:])
    return in_own_process


def _run_waiting():
    """The fork has inherited the test, which could not be pickled."""
    _waiting()
