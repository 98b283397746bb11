"""A trial boot, which alone shows that KVM works."""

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

_SECONDS = 45
_SHAPE = base.Shape(1, 192 * MIB, network=False)
_CONFIG = "trial.json"
_MACHINE = {
    "boot-source": {
        "kernel_image_path": base.LINUX,
        "initrd_path": base.INITRAMFS,
        "boot_args": f"rdinit=/bin/busybox {firecracker.BOOT_ARGUMENTS} -- expr 6000 + 789",
    },
    "machine-config": {"vcpu_count": _SHAPE.vcpus, "mem_size_mib": _SHAPE.memory // MIB},
    "drives": [],
}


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
    return None if b"6789" in output.split() else last_lines(output, 8) or "It printed nothing."


def _boot(program: Path, image: Path, setting: base.Setting) -> bytes | None:
    folder = setting.folder
    for name in (base.LINUX, base.INITRAMFS):
        (folder / name).symlink_to(image / name)
    (folder / _CONFIG).write_text(json.dumps(_MACHINE))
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
