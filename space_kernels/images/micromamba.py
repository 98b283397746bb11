"""Finds micromamba, or fetches a pinned one from its makers, and has it download packages.

It solves and downloads on the host, where its channels, mirrors, certificates and logins are set.
Only the packages then enter the image's build.
"""

import hashlib
import http.client
import os
import subprocess
import urllib.request
from collections.abc import Sequence
from pathlib import Path

import msgspec

from space_kernels.base import files, programs
from space_kernels.base.text import last_lines
from space_kernels.errors import SpaceKernelsError

VERSION = "2.9.0"
SHA256 = "366cd9cd8be14df1ab8ed50352a82111082a36686b2d389fdb79a92c3fafb3e3"
URL = (
    "https://github.com/mamba-org/micromamba-releases/releases/download/"
    f"{VERSION}-0/micromamba-linux-64"
)
_LARGEST_DOWNLOAD = 100 * 2**20
_OWN_COPY = "put micromamba on PATH, for example with: conda install -c conda-forge micromamba"
# Packages must suit the guest, which has no GPU and may move to another host's CPU.
_GUEST = {"GLIBC": "2.41", "LINUX": "6.12", "CUDA": "", "ARCHSPEC": "x86_64"}


class Package(msgspec.Struct, frozen=True):
    name: str
    version: str
    file: str = msgspec.field(name="fn")


class _Actions(msgspec.Struct):
    link: list[Package] = msgspec.field(name="LINK", default_factory=list)


class _Logged(msgspec.Struct):
    level: str
    message: str


class _Report(msgspec.Struct):
    actions: _Actions = msgspec.field(default_factory=_Actions)
    log_history: list[_Logged] = []


def _stands_alone(program: Path) -> bool:
    """It must run in the image too, which a shim or a distribution's build cannot."""
    content = program.read_bytes() if program.is_file() else b""
    return content.startswith(b"\x7fELF") and b"libmamba.so" not in content


def provide(folder: Path, url: str = URL, sha256: str = SHA256) -> Path:
    """The user's own micromamba, or else ours, which is kept in `folder`."""
    ours = folder / f"micromamba-{VERSION}"
    # Its installer sets MAMBA_EXE and a shell function, and may leave PATH alone.
    for found in (programs.find("micromamba"), os.environ.get("MAMBA_EXE"), ours):
        if found and _stands_alone(Path(found)):
            return Path(found)
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            content = response.read(_LARGEST_DOWNLOAD)
    except (OSError, http.client.HTTPException) as error:
        raise SpaceKernelsError(
            f"This build needs a standalone micromamba, and cannot download {url}: {error}.",
            f"Check the network, or {_OWN_COPY}",
        ) from error
    if (digest := hashlib.sha256(content).hexdigest()) != sha256:
        raise SpaceKernelsError(
            f"The download from {url} has SHA-256 {digest}, not {sha256}.",
            f"Nothing was installed. Try again, or {_OWN_COPY}",
        )
    folder.mkdir(parents=True, exist_ok=True)
    files.write_atomically(ours, content, mode=0o755)
    return ours


def _variables(cache: Path) -> dict[str, str]:
    defaults = {f"CONDA_OVERRIDE_{name}": value for name, value in _GUEST.items()}
    if conda := os.environ.get("CONDA_EXE"):  # for the .condarc at the top of that installation
        defaults["MAMBA_ROOT_PREFIX"] = str(Path(conda).parent.parent)
    return {**defaults, **os.environ, "CONDA_PKGS_DIRS": str(cache)}


def download(
    program: Path, specs: Sequence[str], channels: Sequence[str], cache: Path
) -> list[Package]:
    """Fetch into the new folder `cache`, and list the packages in their order of installation."""
    # `create` would add the prefix to the user's list of environments.
    (cache / "empty/conda-meta").mkdir(parents=True)
    (cache / "empty/conda-meta/history").touch()
    # A file, because a channel's address may hold a token and arguments are public.
    named = [name for name in channels if name != "nodefaults"]
    (cache / "wanted.yml").write_bytes(
        msgspec.yaml.encode({"channels": named, "dependencies": specs})
    )
    command = [
        *(str(program), "install", "--yes", "--json", "--download-only", "--platform=linux-64"),
        *(f"--prefix={cache / 'empty'}", f"--file={cache / 'wanted.yml'}"),
        *(["--override-channels"] if "nodefaults" in channels else []),
    ]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, env=_variables(cache), check=False
    )
    try:
        report = msgspec.json.decode(done.stdout, type=_Report)
    except msgspec.DecodeError:
        report = _Report()
    if done.returncode or not report.actions.link:
        logged = (each.message for each in report.log_history if each.level != "info")
        raise SpaceKernelsError(
            "micromamba could not get the conda packages.",
            "Check their names and versions, the channels and the network. Its output follows.",
            last_lines("\n".join(logged).encode() + done.stderr or done.stdout, 40),
        )
    return report.actions.link
