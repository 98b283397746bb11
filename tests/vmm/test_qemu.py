import mmap
import subprocess
from pathlib import Path

import pytest

from space_kernels.base.units import MIB
from space_kernels.daemon.templates import recipe
from space_kernels.images import cpio
from space_kernels.vmm import base, qemu
from tests.support.cache import LIBRARY

PROGRAM = "qemu-system-x86_64"
# Debian 13's firmware. Debian 12's keeps its tables elsewhere.
SEABIOS = "/usr/share/seabios/bios-microvm.bin"
INIT = b"#!/bin/busybox sh\necho found $(/bin/busybox nproc) CPUs\n/bin/busybox reboot -f\n"


@pytest.mark.native
def test_an_initramfs_that_nearly_fills_its_last_page_spares_the_acpi_tables(tmp_path, monkeypatch):
    image, init = LIBRARY.get("default"), cpio.archive({"init": INIT})
    least = (image.folder / base.INITRAMFS).stat().st_size + len(init)
    code = init + bytes((-least - 4) % mmap.PAGESIZE)
    monkeypatch.setattr(recipe, "guest_code", lambda: code)
    recipe.lay_out(tmp_path, image, 16 * MIB)
    shape = base.Shape(vcpus=2, memory=256 * MIB, network=False)

    command = qemu.command_line(Path(PROGRAM), "7.2", shape, booting=True)
    command += ["-bios", SEABIOS]
    console = subprocess.run(command, cwd=tmp_path, input=b"", capture_output=True, check=True)

    assert b"found 2 CPUs" in console.stdout and b"ACPI" not in console.stdout
