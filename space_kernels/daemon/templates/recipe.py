"""All that shapes a template's contents. A change to this file makes every template anew."""

import functools
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from space_kernels.base import files, programs
from space_kernels.base.paths import shipped
from space_kernels.config.settings import Profile
from space_kernels.daemon.vm.kernel_setup import KernelSetup
from space_kernels.daemon.vm.sandbox import Sandbox
from space_kernels.errors import SpaceKernelsError
from space_kernels.images import cpio
from space_kernels.images.library import GuestKernel, Image
from space_kernels.vmm import base

_PACKAGE = Path(__file__).parents[2]
_SHARED_WITH_GUEST = ("link/*.py", "workspace/*.py")
_HOST_SOURCES = (
    "daemon/vm/languages.py",
    "daemon/vm/kernel_setup.py",
    "daemon/templates/recipe.py",
    "netns/layout.py",
)
KERNEL_INFO = "kernel-info.json"


@functools.cache
def guest_code() -> bytes:
    """The agent's source, as a second initramfs. It follows the package, not the image."""
    guest = shipped("guest")
    paths = [*guest.rglob("*.py"), *(p for each in _SHARED_WITH_GUEST for p in _PACKAGE.glob(each))]
    sources = {
        f"code/{p.relative_to((guest if guest in p.parents else _PACKAGE).parent)}": p.read_bytes()
        for p in paths
    }
    return cpio.archive({"init": (guest / "init.sh").read_bytes(), **sources})


@functools.cache
def code_digest() -> str:
    host_code = b"".join((_PACKAGE / name).read_bytes() for name in _HOST_SOURCES)
    return hashlib.sha256(guest_code() + host_code).hexdigest()


def lay_out(folder: Path, image: Image, disk_size: int) -> None:
    for name in (base.LINUX, *base.READ_ONLY_DISKS):
        files.link_or_copy(image.folder / name, folder / name)
    initramfs = cpio.joined((image.folder / base.INITRAMFS).read_bytes(), guest_code())
    (folder / base.INITRAMFS).write_bytes(initramfs)
    with (folder / base.DISK).open("wb") as disk:
        disk.truncate(disk_size)
    # Each clone copies what is written here, so write little. A journal would protect nothing:
    # the disk is only ever used together with the memory of the same moment.
    features = "^has_journal,^resize_inode,sparse_super2"
    extended = "lazy_itable_init=1,num_backup_sb=0,nodiscard"
    command = ["mke2fs", "-q", "-t", "ext4", "-b", "4096", "-m", "0", "-O", features]
    programs.run("Making the disk", [*command, "-E", extended, str(folder / base.DISK)])


async def boot_and_save(
    vm: base.Vm, kernel: GuestKernel, profile: Profile, network: dict[str, Any] | None
) -> None:
    sandbox = Sandbox(vm)
    try:
        try:
            await sandbox.order("entropy", entropy=os.urandom(64).hex(), set_clock=True)
        except SpaceKernelsError as error:
            raise SpaceKernelsError(
                f"The guest did not boot. {error.cause}",
                f"Build the image {profile.image!r} again, or give the profile more memory. "
                "The end of the guest's console follows.",
                error.detail,
            ) from error
        if network:
            await sandbox.order("network", **network)
        setup = KernelSetup(sandbox, kernel, profile)
        await setup.start_standby()
        await setup.start()
        await setup.warm_up()
        await sandbox.order("flush")
        (vm.process.folder / KERNEL_INFO).write_text(json.dumps(sandbox.kernel_info))
        sandbox.connection.close()
        await vm.save_template()
    finally:
        sandbox.connection.close()
        await vm.process.kill()
        vm.close()
