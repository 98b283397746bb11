"""An in-memory VMM behind the real interface, and templates made with it."""

import asyncio
import contextlib
import contextvars
import itertools
import math
import pickle
import socket
from pathlib import Path

from space_kernels.base.paths import private_folder
from space_kernels.daemon.templates.recipe import boot_and_save
from space_kernels.daemon.templates.templates import VmTemplate
from space_kernels.images.library import GuestKernel
from space_kernels.vmm import base
from space_kernels.vmm.memory_file import PAGE, MemoryFile
from tests.simulation.guest import Guest

_MEMORY_SIZE = 64 * PAGE
_KERNEL = GuestKernel(("python", "-m", "ipykernel_launcher"), "python", {})


class Machine:
    """What a VMM's process is: it outlives the daemon that started it."""

    _pids = itertools.count(2**23)  # above any real one

    def __init__(self, folder, guest):
        self.folder, self.guest, self.pid = folder, guest, next(self._pids)
        self.is_paused, self.has_ended, self.handles = False, False, []
        self._loop, self._context = asyncio.get_running_loop(), contextvars.Context()
        self._socket = self._cell = None
        self._fenced_at = math.inf
        self.jobs = []  # the spans of time in which a background job takes a whole CPU
        self._thawed = asyncio.Event()
        self._run_soon()

    @property
    def is_fenced(self):
        return self._loop.time() >= self._fenced_at

    @property
    def runs(self):
        return not (self.is_paused or self.has_ended or self.is_fenced)

    def fence_at(self, deadline):
        """Like the real fence, `inf` leaves it to run, and a time that has passed stops it."""
        self._fenced_at = deadline
        self._thawed.set()
        self._run_soon()

    async def answers(self):
        while self.is_fenced and not self.has_ended:
            self._thawed.clear()
            await self._thawed.wait()
        if self.has_ended:
            raise ConnectionError("it exited")

    def set_paused(self, paused):
        self.is_paused = paused
        self._run_soon()

    def connect(self):
        self._disconnect()
        ours, theirs = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        with ours:
            self._socket = self._context.run(ours.dup)
        self._run_soon()
        return theirs

    def _disconnect(self):
        if self._socket:
            self._loop.remove_reader(self._socket)
            self._socket.close()
        self._socket = None
        self.guest.link.connection_lost()

    def _run_soon(self):
        self._loop.call_soon(self._run, context=self._context.copy())

    def _run(self):
        if self._socket and not self.runs:
            self._loop.remove_reader(self._socket)
        if not self.runs:
            return
        guest = self.guest
        if self._cell and self._cell[0] is guest.cell and self._loop.time() >= self._cell[1]:
            guest.finish_cell(self.folder / base.DISK)
        if self._socket:
            self._loop.add_reader(self._socket, self._run)
            try:
                with contextlib.suppress(BlockingIOError):
                    while data := self._socket.recv(2**16):
                        guest.link.receive(data)
                    raise ConnectionResetError
                guest.take_messages()
                while data := guest.link.data_to_send():
                    self._socket.sendall(data)
            except ConnectionError:
                guest.take_messages()
                self._disconnect()
        if guest.cell and not (self._cell and self._cell[0] is guest.cell):
            self._cell = guest.cell, self._loop.time() + guest.cell.content["seconds"]
            self._loop.call_at(self._cell[1] + 1e-6, self._run)

    def crash_kernel(self, code=-11):
        self.guest.exit(code)
        self._run_soon()

    def end(self):
        if not self.has_ended:
            self.has_ended = True
            self._disconnect()
            self._thawed.set()
            for handle in self.handles:
                handle.exited.set_result(-9)

    def memory(self):
        data = pickle.dumps(self.guest)
        assert len(data) <= _MEMORY_SIZE
        return data.ljust(_MEMORY_SIZE, b"\0")


class MemoryProcess:
    """One daemon's handle on a machine, in place of `vmm.process.Process`."""

    def __init__(self, machine):
        self.machine, self.folder, self.pid = machine, machine.folder, machine.pid
        self.exited = asyncio.get_running_loop().create_future()
        machine.handles.append(self)

    def console_tail(self):
        return ""

    def resident_bytes(self):
        return 0

    def cpu_seconds(self):
        now = asyncio.get_running_loop().time()
        return sum(max(0, min(now, end) - start) for start, end in self.machine.jobs)

    def in_background(self):
        return contextlib.nullcontext()

    def send_signal(self, number):
        self.machine.fence_at(math.inf)  # the daemon only ever sends SIGCONT

    async def kill(self):
        self.machine.end()
        await asyncio.shield(self.exited)


class MemoryVm:
    writes_diffs = syncs_disk = True

    def __init__(self, process, step, stored):
        """`stored` is the memory that its next capture counts changes from."""
        self.process, self._machine, self._step = process, process.machine, step
        self.captured = base.Captured([MemoryFile(), MemoryFile()], base.CAPTURES)
        self._stored, self._taken = stored, None

    async def _call(self, name):
        await self._step(name)
        await self._machine.answers()

    async def dial(self):
        await self._call("dial")
        return self._machine.connect()

    async def is_paused(self):
        await self._call("is_paused")
        return self._machine.is_paused

    async def pause(self):
        await self._call("pause")
        self._machine.set_paused(True)

    async def resume(self):
        await self._call("resume")
        self._machine.set_paused(False)

    async def save_template(self):
        await self.pause()
        (self.process.folder / base.MEMORY).write_bytes(self._machine.memory())
        (self.process.folder / base.STATE).write_bytes(b"devices")

    async def capture(self):
        await self._call("capture")
        assert self._machine.is_paused
        self._taken = self._machine.memory()

    def complete_capture(self):
        self.captured.state.path.write_bytes(b"devices")
        with self.captured.memory.path.open("wb") as file:
            file.truncate(_MEMORY_SIZE)
            for at in range(0, _MEMORY_SIZE, PAGE):
                page = self._taken[at : at + PAGE]
                if page != (self._stored[at : at + PAGE] if self._stored else bytes(PAGE)):
                    file.seek(at)
                    file.write(page)
        return self._stored is not None

    def capture_was_stored(self):
        self._stored = self._taken

    def start_new_chain(self):
        self._stored = None

    def close(self):
        self.captured.close()


class MemoryVmm:
    name, program, loads_on_demand = "memory", Path("memory"), False

    def __init__(self, step):
        """`step` is awaited before each call, which it can delay or fail."""
        self.fingerprint, self._step = {}, step
        self._machines, self.restores = [], 0

    @property
    def machines(self):
        self._machines = [each for each in self._machines if not each.has_ended]
        return self._machines

    def machine(self, shape):
        return ""

    def _start(self, setting, guest, stored):
        self._machines.append(machine := Machine(setting.folder, guest))
        print(f"{asyncio.get_running_loop().time():.3f} VM {machine.pid} starts")
        return MemoryVm(MemoryProcess(machine), self._step, stored)

    async def boot(self, setting):
        return self._start(setting, Guest(), None)

    async def restore(self, setting):
        self.restores += 1
        await self._step("restore_vm")
        memory = (setting.folder / base.MEMORY).read_bytes()
        return self._start(setting, pickle.loads(memory), memory)

    async def adopt(self, process, shape):
        await self._step("adopt")
        await process.machine.answers()
        return MemoryVm(process, self._step, None)

    # In place of what finds and fences real processes.

    def find(self, folder):
        return next((MemoryProcess(m) for m in self.machines if m.folder == folder), None)

    def end(self, folder):
        if process := self.find(folder):
            process.machine.end()

    def allow(self, pid, deadline):
        for machine in self.machines:
            if machine.pid == pid:
                machine.fence_at(deadline)

    def lift(self, pid):
        self.allow(pid, math.inf)

    async def make_template(self, paths, profile):
        folder = private_folder(paths.templates / "memory")
        for name in (*base.READ_ONLY_DISKS, base.DISK):
            (folder / name).write_text("template\n")
        vm = await self.boot(base.Setting(folder, base.Shape(1, _MEMORY_SIZE, False)))
        await boot_and_save(vm, _KERNEL, profile, None)

    def templates(self, paths, networks):
        return _Templates(self, paths, networks)


class _Templates:
    def __init__(self, vmm, paths, networks):
        self._vmm, self._paths, self._networks = vmm, paths, networks

    async def get(self, config, profile, progress):
        paths, shape = self._paths, base.Shape(profile.vcpus, profile.memory, False)
        places = paths.templates / "memory", paths.vms, self._networks
        return VmTemplate(*places, self._vmm, shape, _KERNEL, "", profile, None, None)

    def forget_choice(self):
        pass

    async def sweep(self, config, in_use):
        pass
