"""Fetches the pinned Firecracker and its jailer from its makers."""

import hashlib
import http.client
import io
import tarfile
import urllib.request
from pathlib import Path

from space_kernels.base import files
from space_kernels.errors import SpaceKernelsError

VERSION = "1.18.0"
SHA256 = "1ac8eec866dd5eea14efecf6323e22b23eea24054545338a5b34bc5bca6623cd"
URL = (
    "https://github.com/firecracker-microvm/firecracker/releases/download/"
    f"v{VERSION}/firecracker-v{VERSION}-x86_64.tgz"
)
MEMBER = f"release-v{VERSION}-x86_64/{{}}-v{VERSION}-x86_64"
_LARGEST_DOWNLOAD = 200 * 2**20
_OWN_COPY = 'put your own copy on PATH or name it in config.toml: firecracker = "PATH".'


def location(programs: Path) -> Path:
    return programs / f"firecracker-{VERSION}"


def jailer_location(programs: Path) -> Path:
    return programs / f"jailer-{VERSION}"


def fetch(programs: Path, url: str = URL, sha256: str = SHA256) -> Path:
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            archive = response.read(_LARGEST_DOWNLOAD)
    except (OSError, http.client.HTTPException) as error:
        raise SpaceKernelsError(
            f"Cannot download {url}: {error}.", f"Check the network, or {_OWN_COPY}"
        ) from error
    if (found := hashlib.sha256(archive).hexdigest()) != sha256:
        raise SpaceKernelsError(
            f"The download from {url} has SHA-256 {found}, not {sha256}.",
            f"Nothing was installed. Try again, or {_OWN_COPY}",
        )
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        programs.mkdir(parents=True, exist_ok=True)
        for name, place in (("jailer", jailer_location), ("firecracker", location)):
            program = tar.extractfile(MEMBER.format(name))
            assert program
            files.write_atomically(place(programs), program.read(), mode=0o755)
    return location(programs)
