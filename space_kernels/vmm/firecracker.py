"""Firecracker, driven through its HTTP API."""

import asyncio
import json
import re
import socket
from pathlib import Path
from typing import Any

from space_kernels.egress import layout
from space_kernels.link.endpoint import VSOCK_PORT
from space_kernels.units import MIB
from space_kernels.vmm import base, host
from space_kernels.vmm import firecracker_versions as versions
from space_kernels.vmm.base import Setting, Shape
from space_kernels.vmm.memory_file import holes_are_exact
from space_kernels.vmm.process import connect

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


class FirecrackerVm:
    def __init__(self, program: Path, version: versions.Version, setting: Setting) -> None:
        self._version, self._shape = version, setting.shape
        self.captured = base.Captured()
        self.writes_diffs = (
            versions.writes_sound_diffs(version, setting.shape.memory) and holes_are_exact()
        )
        self._chain_is_whole = True
        self._holds_diff = True
        command = [str(program), "--api-sock", base.API_SOCKET, "--level", "Error"]
        self.process = setting.start(command, self.captured)

    async def call(self, method: str, path: str, body: dict[str, Any]) -> None:
        api = await self.process.connect_when_listening(base.API_SOCKET)
        reader, writer = await asyncio.open_unix_connection(sock=api)
        try:
            data = json.dumps(body)
            writer.write(
                f"{method} {path} HTTP/1.1\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode()
            )
            head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), base.CALL_SECONDS)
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

    async def pause(self) -> None:
        await self.call("PATCH", "/vm", {"state": "Paused"})

    async def resume(self) -> None:
        await self.call("PATCH", "/vm", {"state": "Resumed"})

    async def capture(self) -> None:
        # A diff merges into a capture that the store did not take, so the chain has no gap.
        diff, self._chain_is_whole = self.writes_diffs and self._chain_is_whole, False
        self._holds_diff &= diff
        state, memory = str(self.captured.state.path), str(self.captured.memory.path)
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


class Firecracker:
    name = "firecracker"

    def __init__(self, program: Path, version: versions.Version) -> None:
        self.program, self._version = program, version
        self.fingerprint = {
            "VMM": f"Firecracker {versions.spell(version)}",
            **host.hardware_fingerprint(),
        }

    async def boot(self, setting: Setting) -> FirecrackerVm:
        return await self._start(setting, boot_requests(setting.shape))

    async def restore(self, setting: Setting) -> FirecrackerVm:
        requests = {"/snapshot/load": versions.load_request(self._version)}
        return await self._start(setting, requests)

    async def _start(self, setting: Setting, requests: dict[str, dict[str, Any]]) -> FirecrackerVm:
        vm = FirecrackerVm(self.program, self._version, setting)
        async with vm.process.starting("Firecracker", vm.close):
            for path, body in requests.items():
                await vm.call("PUT", path, body)
        return vm
