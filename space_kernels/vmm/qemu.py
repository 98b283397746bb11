"""QEMU's microvm machine, emulated: the fallback where KVM is absent."""

import asyncio
import contextlib
import json
import os
import re
import secrets
import socket
from pathlib import Path
from typing import Any, BinaryIO

from space_kernels.netns import layout
from space_kernels.vmm import base, host, no_holes, private_pages
from space_kernels.vmm.base import Setting, Shape
from space_kernels.vmm.memory_file import holes_are_exact
from space_kernels.vmm.process import Process

# Emulation runs five-level paging and `rep movsb`, which erms and fsrm invite, very slowly.
_CPU = "max,la57=off,erms=off,fsrm=off"
_TURNS_TO_DRAIN = 200
_INCOMING = "incoming.sock"
_SECCOMP = "on,obsolete=deny,spawn=deny,resourcecontrol=deny"


def clock_arguments() -> str:
    """The emulated TSC is the host's. A guest that measures it on a busy host fails, or hangs."""
    return f"tsc=reliable tsc_early_khz={float(host.cpu()['bogomips']) * 500:.0f}"


def emulation_threads(version: str) -> str:
    """Before 8.1, parallel vCPUs can run code that another has just patched, and Linux panics."""
    return "multi" if _numbers(version) >= (8, 1) else "single"


def boot_arguments(version: str) -> str:
    """Before 8.0, cmpxchg16b can leave garbage in the flags, and Linux panics if it is interrupted
    just then. So Linux does without it. Programs still see it, as x86-64-v2 requires.
    """
    without = " clearcpuid=cx16" if _numbers(version) < (8, 0) else ""
    return f"{base.BOOT_ARGUMENTS} reboot=t SPACE_LINK=serial{without}"


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def confinement(version: str, uid: int | None) -> list[str]:
    """QEMU opens its files first, and takes the uid before the guest runs."""
    if uid is None:
        return ["-sandbox", f"{_SECCOMP},elevateprivileges=deny"]
    option = ("-run-with", "user=") if _numbers(version) >= (9, 1) else ("-runas", "")
    keep_open = f"drive.disk{len(base.READ_ONLY_DISKS)}.auto-read-only=off"
    return ["-sandbox", _SECCOMP, "-set", keep_open, option[0], f"{option[1]}{uid}:{uid}"]


def command_line(program: Path, version: str, shape: Shape, *, booting: bool) -> list[str]:
    # A booting VM writes straight into the memory file; its clones map that file copy-on-write.
    memory = f"mem-path={base.MEMORY},size={shape.memory},share={'on' if booting else 'off'}"
    threads = emulation_threads(version)
    command = [
        *(str(program), "-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"),
        *("-accel", f"tcg,thread={threads},tb-size=256", "-cpu", _CPU),
        *(
            "-machine",
            "microvm,acpi=on,rtc=on,suppress-vmdesc=on,memory-backend=ram",
            "-smp",
            str(shape.vcpus),
        ),
        *("-object", f"memory-backend-file,id=ram,{memory}", "-m", f"{shape.memory}B"),
        *("-global", "virtio-mmio.force-legacy=false"),
        *("-global", "migration.send-configuration=off"),
        *("-serial", "stdio"),
        *("-qmp", f"unix:{base.API_SOCKET},server=on,wait=off"),
    ]
    no_punches = ",discard=off,write-zeroes=off" if shape.balloon else ""  # see no_holes.py
    for index, name in enumerate((*base.READ_ONLY_DISKS, base.DISK)):
        # By default a full host disk pauses the VM, and nothing would tell anyone or resume it.
        access = "cache=unsafe,werror=report" if name == base.DISK else "readonly=on"
        command += ["-drive", f"id=disk{index},file={name},format=raw,if=none,{access}"]
        command += ["-device", f"virtio-blk-device,drive=disk{index}{no_punches}"]
    command += [
        *("-device", "virtio-serial-device,max_ports=2"),
        *("-chardev", f"socket,id=link,path={base.LINK_SOCKET},server=on,wait=off"),
        *("-device", "virtserialport,chardev=link"),
    ]
    if shape.network:
        command += ["-netdev", f"tap,id=net,ifname={layout.TAP},script=no,downscript=no"]
        command += ["-device", f"virtio-net-device,netdev=net,mac={layout.GUEST_MAC}"]
    if shape.balloon:
        command += ["-device", "virtio-balloon-device,deflate-on-oom=on"]
    if not booting:
        return [*command, "-incoming", f"unix:{_INCOMING}"]
    arguments = f"{boot_arguments(version)} {clock_arguments()}"
    return [*command, "-kernel", base.LINUX, "-initrd", base.INITRAMFS, "-append", arguments]


class QemuVm:
    syncs_disk = False

    def __init__(self, process: Process, captured: base.Captured, mapped: BinaryIO) -> None:
        self.process, self.captured, self._mapped = process, captured, mapped
        self.writes_diffs = self._chain_is_whole = holes_are_exact()
        self._written, self._digests = b"", private_pages.Digests()

    async def call(self, *commands: tuple[str, dict[str, Any]]) -> Any:
        """Returns what the last command does."""
        monitor = await self.process.connect_when_listening(base.API_SOCKET)
        reader, writer = await asyncio.open_unix_connection(sock=monitor)
        try:
            for name, arguments in (("qmp_capabilities", {}), *commands):
                # The answer to a killed daemon's last command may arrive here.
                request = {"execute": name, "arguments": arguments, "id": secrets.token_hex(4)}
                writer.write(json.dumps(request).encode())
                answer: dict[str, Any] = {}
                async with asyncio.timeout(base.CALL_SECONDS):
                    while answer.get("id") != request["id"]:
                        answer = json.loads(await reader.readuntil())
                if "error" in answer:
                    raise OSError(f"{name} gave {answer['error']['desc']}")
            return answer["return"]
        finally:
            writer.close()

    async def dial(self) -> socket.socket:
        return await self.process.connect(base.LINK_SOCKET)

    async def is_paused(self) -> bool:
        return not (await self.call(("query-status", {})))["running"]

    async def pause(self) -> None:
        await self.call(("stop", {}))
        # A stopped QEMU still moves bytes from the closed link into guest memory, 4 KiB at each
        # turn of its loop. That must end before a capture, or devices and memory would disagree.
        for _ in range(_TURNS_TO_DRAIN):
            devices = await self.call(("query-chardev", {}))
            link = next(device for device in devices if device["label"] == "link")
            if link["filename"].startswith("disconnected:"):
                return

    async def resume(self) -> None:
        await self.call(("cont", {}))

    async def set_balloon(self, size: int) -> None:
        await self.call(("balloon", {"value": os.fstat(self._mapped.fileno()).st_size - size}))

    async def _save_devices(self) -> None:
        # Despite its name, this command needs no Xen. It saves all but the RAM.
        arguments = {"filename": self.captured.state_name, "live": False}
        await self.call(("xen-save-devices-state", arguments))

    async def save_template(self) -> None:
        await self.pause()
        await self._save_devices()
        await self.process.kill()
        (self.process.folder / base.STATE).write_bytes(self.captured.state.path.read_bytes())

    async def capture(self) -> None:
        await self._save_devices()
        self.captured.memory.clear()
        source, target = self._mapped.fileno(), self.captured.memory.fd
        self._written = await asyncio.to_thread(
            private_pages.copy_written_pages, self.process.pid, source, target
        )

    def complete_capture(self) -> bool:
        source, target, diff = self._mapped.fileno(), self.captured.memory.fd, self._chain_is_whole
        self._digests.take(self._written, target, leave_out_stored=diff)
        if diff:
            self._digests.copy_reverted_pages(source, target)
        else:
            private_pages.copy_other_pages(self._written, source, target)
        return diff

    def capture_was_stored(self) -> None:
        self.captured.memory.clear()
        self._digests.mark_stored()
        self._chain_is_whole = self.writes_diffs

    def start_new_chain(self) -> None:
        self._chain_is_whole = False

    def close(self) -> None:
        self.captured.close()
        self._mapped.close()
        self._digests.close()


class Qemu:
    name, loads_on_demand = "qemu", False

    def __init__(self, program: Path, version: str) -> None:
        self.program, self._version = program, version
        self.fingerprint = {
            "VMM": f"QEMU {version}",
            "CPU model": host.hardware_fingerprint()["CPU model"],  # sets the TSC's rate
        }

    def machine(self, shape: Shape) -> str:
        devices = command_line(Path(), self._version, shape, booting=False)
        return json.dumps([devices, boot_arguments(self._version)])

    async def boot(self, setting: Setting) -> QemuVm:
        return await self._start(setting, booting=True)

    async def restore(self, setting: Setting) -> QemuVm:
        return await self._start(setting, booting=False)

    async def adopt(self, process: Process, shape: Shape) -> QemuVm:
        with contextlib.ExitStack() as undo:
            # Where ptrace is for ancestors only, this VM could never be saved again.
            Path(f"/proc/{process.pid}/mem").open("rb").close()
            mapped = undo.enter_context(open(process.open(base.MEMORY, os.O_RDONLY), "rb"))
            vm = QemuVm(process, base.Captured.of(process), mapped)
            undo.callback(vm.close)
            status = await vm.call(("query-status", {}))
            if status["status"] == "inmigrate":
                raise OSError("its VM had not started")
            if not status["running"]:
                await vm.pause()  # which the last daemon may not have finished
            vm.captured.memory.clear()
            vm.start_new_chain()
            undo.pop_all()
        return vm

    async def _start(self, setting: Setting, *, booting: bool) -> QemuVm:
        command = command_line(self.program, self._version, setting.shape, booting=booting)
        command += confinement(self._version, setting.jail.uid if setting.jail else None)
        with contextlib.ExitStack() as undo:
            if booting:
                (setting.folder / base.MEMORY).touch()
            mapped = undo.enter_context((setting.folder / base.MEMORY).open("rb"))
            confine = no_holes.ignore_punches if setting.shape.balloon else lambda: None
            vm = QemuVm(*await setting.start(command, confine), mapped)
            undo.pop_all()
        async with vm.process.starting("QEMU", vm.close):
            if not booting:
                with await vm.process.connect_when_listening(_INCOMING) as incoming:
                    state = (setting.folder / base.STATE).read_bytes()
                    await asyncio.get_running_loop().sock_sendall(incoming, state)
            await vm.call()
        return vm
