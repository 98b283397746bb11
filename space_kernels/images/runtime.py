"""Builds what every guest needs beside its image: Linux, the initramfs and the agent's Python."""

import lzma
import re
import shlex
import shutil
import struct
import sys
import tarfile
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from space_kernels.base.programs import Progress
from space_kernels.images import bootstrap, cpio, unpacked

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

FILES = ("vmlinux", "initramfs", "agent.disk")
MODULES = (
    "virtio_mmio",
    "virtio_blk",
    "virtio_net",
    "virtio_balloon",
    "vmw_vsock_virtio_transport",
    "squashfs",
    "overlay",
)
_OPTIONS = (
    "--include=busybox-static,python3-minimal,libpython3-stdlib",
    '--extract-hook=sh -c "$SPACE_SCRIPT" runtime "$1"',
)


def unpack_linux(bz_image: bytes) -> bytes:
    """The ELF inside a bzImage, as the x86 boot protocol lays it out."""
    setup_sectors = bz_image[0x1F1]
    offset, length = struct.unpack_from("<II", bz_image, 0x248)
    start = (setup_sectors + 1) * 512 + offset
    payload = bz_image[start : start + length]
    return zstd.ZstdDecompressor().decompress(payload)


def module_files(boot: tarfile.TarFile, wanted: Iterable[str]) -> dict[str, bytes]:
    """The modules and what they depend on, named so that they sort in load order."""
    members = {
        PurePosixPath(member.name).name.removesuffix(".ko.xz").replace("-", "_"): member.name
        for member in boot
    }
    ordered: dict[str, bytes] = {}

    def add(name: str) -> None:
        if name not in ordered:
            module = lzma.decompress(_read(boot, members[name]))
            depends = re.search(rb"\0depends=([^\0]+)", module)
            for other in depends[1].decode().split(",") if depends else ():
                add(other.replace("-", "_"))
            ordered[name] = module

    for name in wanted:
        add(name)
    return {f"modules/{n:02}-{name}.ko": data for n, (name, data) in enumerate(ordered.items())}


def _read(tar: tarfile.TarFile, name: str) -> bytes:
    file = tar.extractfile(name)
    assert file
    return file.read()


def _build_in_chroot(disk: Path, boot_tar: Path, script: str, progress: Progress) -> None:
    root_tar = disk.with_suffix(".tar")
    options = [
        *bootstrap.AS_TAR,
        "--variant=extract",
        *_OPTIONS,
        f"--extract-hook=download /boot.tar {shlex.quote(str(boot_tar))}",
        '--extract-hook=rm "$1/boot.tar"',
    ]
    bootstrap.mmdebstrap("Fetching Linux", root_tar, options, {"SPACE_SCRIPT": script}, progress)
    bootstrap.squash(root_tar, disk)
    root_tar.unlink()


def _build_unpacked(disk: Path, boot_tar: Path, script: str, progress: Progress) -> None:
    root = disk.resolve().with_suffix("")
    # The script enters the tree only to compile bytecode.
    env = {"SPACE_SCRIPT": "chroot() { :; }\n" + script}
    bootstrap.mmdebstrap("Fetching Linux", root, bootstrap.AS_FILES + _OPTIONS, env, progress)
    unpacked.compile_bytecode(root, "usr/lib")
    (root / "boot.tar").rename(boot_tar)
    bootstrap.squash_folder(root, disk)
    shutil.rmtree(root)


def build_runtime(folder: Path, progress: Progress, modules: Iterable[str] = MODULES) -> None:
    """Write FILES into `folder`."""
    boot_tar, script = folder / "boot.tar", (bootstrap.RECIPES / "runtime.sh").read_text()
    build = _build_unpacked if bootstrap.chroot_obstacle() else _build_in_chroot
    build(folder / "agent.disk", boot_tar, script, progress)
    with tarfile.open(boot_tar) as boot:
        (folder / "vmlinux").write_bytes(unpack_linux(_read(boot, "vmlinuz")))
        files = {"bin/busybox": _read(boot, "busybox"), **module_files(boot, modules)}
    (folder / "initramfs").write_bytes(cpio.archive(files))
    boot_tar.unlink()
