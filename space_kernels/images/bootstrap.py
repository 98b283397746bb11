"""Runs mmdebstrap and mksquashfs, the two tools behind every disk."""

import os
import platform
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from space_kernels.base import programs
from space_kernels.base.paths import shipped
from space_kernels.base.programs import Progress
from space_kernels.base.text import last_lines
from space_kernels.errors import SpaceKernelsError
from space_kernels.images import host_settings

RECIPES = shipped("images")
# lz4 costs a guest the least time to read, which matters most under emulation.
_SQUASH_OPTIONS = ("-comp", "lz4", "-no-xattrs", "-quiet", "-no-progress", "-root-mode", "755")
_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_SIGNERS = (b"(12/bookworm)", b"(13/trixie)")  # in the names of the keys that sign the suite
AS_TAR = (f"--mode={'root' if os.getuid() == 0 else 'unshare'}", "--format=tar")
# Unpacks packages into a folder. It needs no privilege, and runs none of their scripts, for fear
# of which a newer mmdebstrap would refuse root.
AS_FILES = (
    "--mode=chrootless",
    "--variant=extract",
    "--format=directory",
    "--skip=check/chrootless",
)


def check_host() -> None:
    """Raise what would stop a build, before the build spends any time."""
    if platform.machine() != "x86_64":
        raise SpaceKernelsError(
            f"This host is {platform.machine()}, and guests are built for x86-64 only.",
            "Use an x86-64 Linux host.",
        )
    programs.require("mmdebstrap")
    programs.require("mksquashfs")
    if not _KEYRING.exists():
        raise SpaceKernelsError(
            "Debian's signing keys are not installed.",
            "Install them with: sudo apt-get install debian-archive-keyring",
        )
    if not any(name in _KEYRING.read_bytes() for name in _SIGNERS):
        raise SpaceKernelsError(
            f"This host's copy of Debian's signing keys is too old for {host_settings.SUITE}.",
            "Use Debian 12 or 13, or Ubuntu 24.04 or later.",
        )


def chroot_obstacle() -> SpaceKernelsError | None:
    """Why a build cannot run programs inside the new tree, if it cannot."""
    if os.getuid() == 0:
        return None
    what = "Running install scripts or commands in an image, as an ordinary user, needs"
    if not programs.find("newuidmap"):
        return SpaceKernelsError(
            f"{what} the program newuidmap.", "Install it with: sudo apt-get install uidmap"
        )
    trial = [str(programs.require("mmdebstrap")), "--unshare-helper", "true"]
    done = subprocess.run(trial, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        return SpaceKernelsError(
            f"{what} a user namespace and a range in /etc/subuid.",
            "Ask your admin for them, or build elsewhere and use `image export` and `import`.",
            last_lines(done.stderr, 5),
        )
    return None


def mmdebstrap(
    what: str, target: Path, options: Sequence[str], env: Mapping[str, str], progress: Progress
) -> None:
    """`options` begin with AS_TAR or AS_FILES."""
    programs.run(
        what,
        [
            "mmdebstrap",
            "--verbose",
            f"--keyring={_KEYRING}",
            "--dpkgopt=force-unsafe-io",
            "--dpkgopt=path-exclude=/usr/share/man/*",
            "--dpkgopt=path-exclude=/usr/share/locale/*/LC_MESSAGES/*",
            *options,
            host_settings.SUITE,
            target,
            *host_settings.apt_sources(),
        ],
        fix="Check the package names and the network. The step's last output follows.",
        progress=progress,
        # The build's own user ids cannot enter a private folder, and /tmp is often small.
        env={**host_settings.apt_environment(), **env, "TMPDIR": "/var/tmp"},
    )


def squash(tar: Path, target: Path) -> None:
    with tar.open("rb") as source:
        command: list[str | Path] = ["mksquashfs", "-", target, "-tar", *_SQUASH_OPTIONS]
        programs.run("Packing the disk", command, stdin=source)


def squash_folder(folder: Path, target: Path) -> None:
    programs.run("Packing the disk", ["mksquashfs", folder, target, "-all-root", *_SQUASH_OPTIONS])
