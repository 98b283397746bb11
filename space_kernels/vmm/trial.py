"""A trial boot and a trial restore, which alone show that KVM works."""

import asyncio
import contextlib
import json
import os
import shutil
import tempfile
from pathlib import Path

from space_kernels.base.paths import private_folder
from space_kernels.base.text import last_lines
from space_kernels.base.threads import in_own_thread
from space_kernels.base.units import MIB
from space_kernels.vmm import base, firecracker, jail, process
from space_kernels.vmm import firecracker_versions as versions

_SECONDS = 45
_SHAPE = base.Shape(1, 192 * MIB, network=False)
_CONFIG = "trial.json"
_SUM = "expr 6000 + 789"
# Linux reports how its first program ended. Either line alone may be lost as the VMM exits.
_SIGNS = (b"6789", b"exitcode=0x00000000")


def _lay_out(folder: Path, image: Path, command: str) -> None:
    for name in (base.LINUX, base.INITRAMFS):
        (folder / name).symlink_to(image / name)
    machine = {
        "boot-source": {
            "kernel_image_path": base.LINUX,
            "initrd_path": base.INITRAMFS,
            "boot_args": f"rdinit=/bin/busybox {firecracker.BOOT_ARGUMENTS} -- {command}",
        },
        "machine-config": {"vcpu_count": _SHAPE.vcpus, "mem_size_mib": _SHAPE.memory // MIB},
        "drives": [],
    }
    (folder / _CONFIG).write_text(json.dumps(machine))


def trial_boot(program: Path, image: Path, jails: jail.Jails | None = None) -> str | None:
    """What went wrong, if Linux did not reach its first program."""
    if jails:
        folder, cell = jails.new_folder(private_folder(jails.paths.vms))
    else:
        folder, cell = Path(tempfile.mkdtemp()), None
    try:
        output = _boot(program, image, base.Setting(folder, _SHAPE, jail=cell))
    finally:
        shutil.rmtree(folder)
    if output is None:
        return f"It had not booted after {_SECONDS} s."
    has_run = any(sign in output.split() for sign in _SIGNS)
    return None if has_run else last_lines(output, 8) or "It printed nothing."


def _boot(program: Path, image: Path, setting: base.Setting) -> bytes | None:
    folder = setting.folder
    _lay_out(folder, image, _SUM)
    command = [str(program), "--no-api", "--config-file", _CONFIG]
    if setting.jail:
        shared = (base.LINUX, base.INITRAMFS, _CONFIG)
        running = in_own_thread(lambda: jail.spawn(command, setting, shared, ())).result()
    else:
        running = process.spawn(command, folder)
    try:
        return os.read(running.console, 2**16) if running.ends_within(_SECONDS) else None
    except BlockingIOError:
        return b""
    finally:
        running.end(folder)


def trial_restore(vmm: firecracker.Firecracker, image: Path) -> str | None:
    """What went wrong, if a VM did not run on from its snapshot."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            asyncio.run(asyncio.wait_for(_restore(vmm, image, Path(folder)), 4 * _SECONDS))
        except OSError as error:
            return f"It boots, but did not run on from a snapshot: {str(error) or 'it hung'}"
    return None


async def _restore(vmm: firecracker.Firecracker, image: Path, folder: Path) -> None:
    (first := folder / "first").mkdir()
    (second := folder / "second").mkdir()
    _lay_out(first, image, f'sh -c "while :; do /bin/busybox {_SUM}; /bin/busybox sleep 1; done"')
    for name in (base.STATE, base.MEMORY):
        (second / name).symlink_to(first / name)
    command = [str(vmm.program), "--api-sock", base.API_SOCKET, "--level", "Error"]
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(
            (vm := process.Process([*command, "--config-file", _CONFIG], first)).kill
        )
        await _printed_sum(vm)
        await firecracker.call(vm, "PATCH", "/vm", {"state": "Paused"})
        snapshot = versions.create_request(vmm.version, base.STATE, base.MEMORY, diff=False)
        await firecracker.call(vm, "PUT", "/snapshot/create", snapshot)
        stack.push_async_callback((vm := process.Process(command, second)).kill)
        await firecracker.call(vm, "PUT", "/snapshot/load", versions.load_request(vmm.version))
        await _printed_sum(vm)


async def _printed_sum(vm: process.Process) -> None:
    while "6789" not in (printed := vm.console_tail()).split():
        if (await asyncio.wait([vm.exited], timeout=0.05))[0]:
            raise OSError(printed or "it exited")
