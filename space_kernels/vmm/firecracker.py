"""Firecracker, driven through its HTTP API."""

import asyncio
import json
import re
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from space_kernels.base.units import MIB
from space_kernels.link.endpoint import VSOCK_PORT
from space_kernels.netns import layout
from space_kernels.vmm import base, host, jail
from space_kernels.vmm import firecracker_versions as versions
from space_kernels.vmm.base import Setting, Shape
from space_kernels.vmm.memory_file import holes_are_exact
from space_kernels.vmm.process import Process

BOOT_ARGUMENTS = f"{base.BOOT_ARGUMENTS} reboot=k SPACE_LINK=vsock"
_LONGEST_ANSWER = 4096
_TEMPLATE_FILES = (base.DISK, base.MEMORY, base.STATE)


def boot_requests(shape: Shape) -> dict[str, dict[str, Any]]:
    """No balloon or entropy device: older releases have flaws in both that a guest can reach."""
    drives = {
        f"/drives/disk{index}": {
            "drive_id": f"disk{index}",
            "path_on_host": name,
            "is_root_device": False,
            "is_read_only": name != base.DISK,
        }
        for index, name in enumerate((*base.READ_ONLY_DISKS, base.DISK))
    }
    interface = {"iface_id": "eth0", "host_dev_name": layout.TAP, "guest_mac": layout.GUEST_MAC}
    return {
        "/machine-config": {
            "vcpu_count": shape.vcpus,
            "mem_size_mib": shape.memory // MIB,
            "track_dirty_pages": True,
        },
        "/boot-source": {
            "kernel_image_path": base.LINUX,
            "initrd_path": base.INITRAMFS,
            "boot_args": BOOT_ARGUMENTS,
        },
        **drives,
        **({"/network-interfaces/eth0": interface} if shape.network else {}),
        "/vsock": {"guest_cid": 3, "uds_path": base.LINK_SOCKET},
        "/actions": {"action_type": "InstanceStart"},
    }


async def _call(process: Process, method: str, path: str, body: object = None) -> bytes:
    data = "" if body is None else json.dumps(body)
    async with asyncio.timeout(base.CALL_SECONDS):
        api = await process.connect_when_listening(base.API_SOCKET)
        reader, writer = await asyncio.open_unix_connection(sock=api)
        try:
            writer.write(
                f"{method} {path} HTTP/1.1\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode()
            )
            head = await reader.readuntil(b"\r\n\r\n")
            length = re.search(rb"(?i)content-length: (\d{1,9})", head)
            answer = await reader.readexactly(min(int(length[1]) if length else 0, _LONGEST_ANSWER))
        finally:
            writer.close()
    if not head.startswith((b"HTTP/1.1 200", b"HTTP/1.1 204")):
        raise OSError(f"{method} {path} gave {(answer or head).decode(errors='replace')}")
    return answer


class FirecrackerVm:
    def __init__(
        self, process: Process, captured: base.Captured, version: versions.Version, shape: Shape
    ) -> None:
        self.process, self.captured = process, captured
        self._version, self._shape = version, shape
        self.writes_diffs = versions.writes_sound_diffs(version, shape.memory) and holes_are_exact()
        self._chain_is_whole = True
        self._holds_diff = True

    async def call(self, method: str, path: str, body: object = None) -> bytes:
        return await _call(self.process, method, path, body)

    async def dial(self) -> socket.socket:
        loop = asyncio.get_running_loop()
        connection = await self.process.connect(base.LINK_SOCKET)
        try:
            connection.send(b"CONNECT %d\n" % VSOCK_PORT)
            if not (await loop.sock_recv(connection, 32)).startswith(b"OK "):
                raise ConnectionRefusedError("the agent is not listening")
        except BaseException:
            connection.close()
            raise
        return connection

    async def is_paused(self) -> bool:
        return b'"Paused"' in await self.call("GET", "/")

    async def pause(self) -> None:
        await self.call("PATCH", "/vm", {"state": "Paused"})

    async def resume(self) -> None:
        await self.call("PATCH", "/vm", {"state": "Resumed"})

    async def capture(self) -> None:
        # A diff merges into a capture that the store did not take, so the chain has no gap.
        diff, self._chain_is_whole = self.writes_diffs and self._chain_is_whole, False
        self._holds_diff &= diff
        state, memory = self.captured.state_name, self.captured.memory_name
        request = versions.create_request(self._version, state, memory, diff=diff)
        await self.call("PUT", "/snapshot/create", request)
        self._chain_is_whole = True

    def complete_capture(self) -> bool:
        return self._holds_diff

    def capture_was_stored(self) -> None:
        self.captured.memory.clear()
        self._holds_diff = True

    def start_new_chain(self) -> None:
        self._chain_is_whole = False

    def close(self) -> None:
        self.captured.close()

    async def save_template(self) -> None:
        await self.pause()
        # A booted VM's first diff is whole, and has holes where a full snapshot would write zeros.
        diff = versions.writes_sound_diffs(self._version, self._shape.memory)
        request = versions.create_request(self._version, base.STATE, base.MEMORY, diff=diff)
        await self.call("PUT", "/snapshot/create", request)
        await self.process.kill()
        if self.process.is_jailed:
            jail.take_back(self.process.folder, _TEMPLATE_FILES)


class Firecracker:
    name = "firecracker"

    def __init__(self, program: Path, version: versions.Version) -> None:
        self.program, self._version = program, version
        self.fingerprint = {
            "VMM": f"Firecracker {versions.spell(version)}",
            **host.hardware_fingerprint(),
        }

    def machine(self, shape: Shape) -> str:
        return json.dumps(boot_requests(shape))

    async def boot(self, setting: Setting) -> FirecrackerVm:
        shared = (base.LINUX, base.INITRAMFS, *base.READ_ONLY_DISKS)
        return await self._start(setting, boot_requests(setting.shape), shared, _TEMPLATE_FILES)

    async def restore(self, setting: Setting) -> FirecrackerVm:
        requests = {"/snapshot/load": versions.load_request(self._version)}
        shared = (base.MEMORY, base.STATE, *base.READ_ONLY_DISKS)
        return await self._start(setting, requests, shared, (base.DISK,))

    async def adopt(self, process: Process, shape: Shape) -> FirecrackerVm:
        # Calls are served in turn, so whatever the last daemon asked for has ended by now.
        about = (await _call(process, "GET", "/")).decode(errors="replace")
        number = re.search(r'"vmm_version": ?"([^"]*)"', about)
        version = versions.parse_version(f"Firecracker v{number[1]}") if number else None
        if not version or not re.search('"(Running|Paused)"', about):
            raise OSError("its VM had not started")
        vm = FirecrackerVm(process, base.Captured.of(process), version, shape)
        vm.captured.memory.clear()
        vm.start_new_chain()
        return vm

    async def _start(
        self,
        setting: Setting,
        requests: dict[str, dict[str, Any]],
        shared: Sequence[str],
        own: Sequence[str],
    ) -> FirecrackerVm:
        command = [str(self.program), "--api-sock", base.API_SOCKET, "--level", "Error"]
        if setting.jail:
            process = await Process.start(
                setting.folder, lambda: jail.spawn(command, setting, shared, own)
            )
            async with process.starting("Firecracker's jailer", lambda: None):
                captured = base.Captured.of(process)
        else:
            process, captured = await setting.start(command)
        vm = FirecrackerVm(process, captured, self._version, setting.shape)
        async with vm.process.starting("Firecracker", vm.close):
            for path, body in requests.items():
                await vm.call("PUT", path, body)
        return vm
