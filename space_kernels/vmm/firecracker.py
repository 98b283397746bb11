"""Firecracker, driven through its HTTP API."""

import asyncio
import json
import socket
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import h11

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


def boot_arguments(vcpus: int, flags: Collection[str]) -> str:
    words = [BOOT_ARGUMENTS]
    if vcpus > 1:  # a restore leaves their TSCs apart, so that time could go back
        words.append("clocksource=kvm-clock")
    if "amx_tile" in flags:  # a snapshot lacks IA32_XFD, so the tiles would be lost
        words.append("clearcpuid=amx_tile")
    return " ".join(words)


def boot_requests(shape: Shape, *, balloon: bool) -> dict[str, dict[str, Any]]:
    """No entropy device: older releases have a flaw in it that a guest can reach."""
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
            "boot_args": boot_arguments(shape.vcpus, host.flags()),
        },
        **drives,
        **({"/network-interfaces/eth0": interface} if shape.network else {}),
        **({"/balloon": {"amount_mib": 0, "deflate_on_oom": True}} if balloon else {}),
        "/vsock": {"guest_cid": 3, "uds_path": base.LINK_SOCKET},
        "/actions": {"action_type": "InstanceStart"},
    }


async def call(process: Process, method: str, path: str, body: object = None) -> bytes:
    data = b"" if body is None else json.dumps(body).encode()
    client, loop = h11.Connection(h11.CLIENT), asyncio.get_running_loop()
    headers = [("Host", "localhost"), ("Content-Length", str(len(data)))]
    head = client.send(h11.Request(method=method, target=path, headers=headers))
    status, answer, event = 0, b"", None
    async with asyncio.timeout(base.CALL_SECONDS):
        with await process.connect_when_listening(base.API_SOCKET) as api:
            await loop.sock_sendall(api, head + data)
            while len(answer) < _LONGEST_ANSWER and not isinstance(event, h11.EndOfMessage):
                try:
                    event = client.next_event()
                except h11.RemoteProtocolError as error:
                    raise OSError(f"{method} {path} got no proper answer ({error})") from error
                if event is h11.NEED_DATA:
                    client.receive_data(await loop.sock_recv(api, _LONGEST_ANSWER))
                elif isinstance(event, h11.Data):
                    answer = (answer + event.data)[:_LONGEST_ANSWER]
                elif isinstance(event, h11.Response):
                    status = event.status_code
                elif isinstance(event, h11.InformationalResponse):  # they could come without end
                    break
    if status not in (200, 204):
        raise OSError(f"{method} {path} gave {answer.decode(errors='replace') or status}")
    return answer


async def _describe(process: Process) -> tuple[str, str]:
    """The VM's state, and Firecracker's version."""
    try:
        about = json.loads(await call(process, "GET", "/"))
        return str(about["state"]), str(about["vmm_version"])
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise OSError(f"GET / gave no description of the VM ({error!r})") from error


class FirecrackerVm:
    syncs_disk = True

    def __init__(
        self, process: Process, captured: base.Captured, version: versions.Version, shape: Shape
    ) -> None:
        self.process, self.captured = process, captured
        self._version, self._shape = version, shape
        self.writes_diffs = versions.writes_sound_diffs(version, shape.memory) and holes_are_exact()
        self._chain_is_whole = True
        self._holds_diff = True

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
        return (await _describe(self.process))[0] == "Paused"

    async def pause(self) -> None:
        await call(self.process, "PATCH", "/vm", {"state": "Paused"})

    async def resume(self) -> None:
        await call(self.process, "PATCH", "/vm", {"state": "Resumed"})

    async def set_balloon(self, size: int) -> None:
        await call(self.process, "PATCH", "/balloon", {"amount_mib": size // MIB})

    async def capture(self) -> None:
        # A diff merges into a capture that the store did not take, so the chain has no gap.
        diff, self._chain_is_whole = self.writes_diffs and self._chain_is_whole, False
        self._holds_diff &= diff
        state, memory = self.captured.state_name, self.captured.memory_name
        request = versions.create_request(self._version, state, memory, diff=diff)
        await call(self.process, "PUT", "/snapshot/create", request)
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
        await call(self.process, "PUT", "/snapshot/create", request)
        await self.process.kill()
        if self.process.is_jailed:
            jail.take_back(self.process.folder, _TEMPLATE_FILES)


class Firecracker:
    name, loads_on_demand = "firecracker", True

    def __init__(self, program: Path, version: versions.Version) -> None:
        self.program, self.version = program, version
        self.fingerprint = {
            "VMM": f"Firecracker {versions.spell(version)}",
            **host.hardware_fingerprint(),
        }

    @property
    def has_balloon(self) -> bool:
        return versions.has_safe_balloon(self.version)

    def _boot_requests(self, shape: Shape) -> dict[str, dict[str, Any]]:
        return boot_requests(shape, balloon=shape.balloon and self.has_balloon)

    def machine(self, shape: Shape) -> str:
        return json.dumps(self._boot_requests(shape))

    async def boot(self, setting: Setting) -> FirecrackerVm:
        shared = (base.LINUX, base.INITRAMFS, *base.READ_ONLY_DISKS)
        requests = self._boot_requests(setting.shape)
        return await self._start(setting, requests, shared, _TEMPLATE_FILES)

    async def restore(self, setting: Setting) -> FirecrackerVm:
        load = versions.load_request(self.version, on_demand=setting.on_demand)
        shared, own = [base.STATE, *base.READ_ONLY_DISKS], [base.DISK]
        if setting.on_demand:
            own.append(base.FAULTS_SOCKET)
        else:
            shared.append(base.MEMORY)
        return await self._start(setting, {"/snapshot/load": load}, shared, own)

    async def adopt(self, process: Process, shape: Shape) -> FirecrackerVm:
        # Calls are served in turn, so whatever the last daemon asked for has ended by now.
        state, number = await _describe(process)
        if not (version := versions.parse_number(number)) or state not in ("Running", "Paused"):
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
        vm = FirecrackerVm(process, captured, self.version, setting.shape)
        async with vm.process.starting("Firecracker", vm.close):
            for path, body in requests.items():
                await call(process, "PUT", path, body)
        return vm
