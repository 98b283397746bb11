"""Firecracker, driven through its HTTP API."""

import asyncio
import json
import re
import socket
from pathlib import Path
from typing import Any

from space_kernels.link.endpoint import VSOCK_PORT
from space_kernels.units import MIB
from space_kernels.vmm import base, host
from space_kernels.vmm import firecracker_versions as versions
from space_kernels.vmm.base import Shape
from space_kernels.vmm.process import Process, connect

BOOT_ARGUMENTS = f"{base.BOOT_ARGUMENTS} reboot=k SPACE_LINK=vsock"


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
        "/vsock": {"guest_cid": 3, "uds_path": base.LINK_SOCKET},
        "/actions": {"action_type": "InstanceStart"},
    }


class FirecrackerVm:
    def __init__(self, process: Process, version: versions.Version, shape: Shape) -> None:
        self.process, self._version, self._shape = process, version, shape

    async def call(self, method: str, path: str, body: dict[str, Any]) -> None:
        api = await self.process.connect_when_listening(base.API_SOCKET)
        reader, writer = await asyncio.open_unix_connection(sock=api)
        try:
            data = json.dumps(body)
            writer.write(
                f"{method} {path} HTTP/1.1\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode()
            )
            head = await reader.readuntil(b"\r\n\r\n")
            if not head.startswith(b"HTTP/1.1 204"):
                length = re.search(rb"(?i)content-length: (\d+)", head)
                fault = await reader.readexactly(int(length[1])) if length else head
                raise OSError(f"{method} {path} gave {fault.decode(errors='replace')}")
        finally:
            writer.close()

    async def dial(self) -> socket.socket:
        loop = asyncio.get_running_loop()
        connection = await connect(self.process.folder / base.LINK_SOCKET)
        try:
            connection.send(b"CONNECT %d\n" % VSOCK_PORT)
            if not (await loop.sock_recv(connection, 32)).startswith(b"OK "):
                raise ConnectionRefusedError("the agent is not listening")
        except BaseException:
            connection.close()
            raise
        return connection

    async def save_template(self) -> None:
        await self.call("PATCH", "/vm", {"state": "Paused"})
        # A booted VM's first diff is whole, and has holes where a full snapshot would write zeros.
        diff = versions.writes_sound_diffs(self._version, self._shape.memory)
        request = versions.create_request(self._version, base.STATE, base.MEMORY, diff=diff)
        await self.call("PUT", "/snapshot/create", request)
        await self.process.kill()


class Firecracker:
    name = "firecracker"

    def __init__(self, program: Path, version: versions.Version) -> None:
        self.program, self._version = program, version
        self.fingerprint = {
            "VMM": f"Firecracker {versions.spell(version)}",
            **host.hardware_fingerprint(),
        }

    async def boot(self, folder: Path, shape: Shape) -> FirecrackerVm:
        return await self._start(folder, shape, boot_requests(shape), console=True)

    async def restore(self, folder: Path, shape: Shape) -> FirecrackerVm:
        requests = {"/snapshot/load": versions.load_request(self._version)}
        return await self._start(folder, shape, requests, console=False)

    async def _start(
        self, folder: Path, shape: Shape, requests: dict[str, dict[str, Any]], *, console: bool
    ) -> FirecrackerVm:
        command = [str(self.program), "--api-sock", base.API_SOCKET, "--level", "Error"]
        vm = FirecrackerVm(Process(command, folder, console=console), self._version, shape)
        async with vm.process.starting("Firecracker"):
            for path, body in requests.items():
                await vm.call("PUT", path, body)
        return vm
