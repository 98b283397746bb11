"""The images on this host. Each is a folder that never changes; a name is a link to one."""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from space_kernels.base import files
from space_kernels.base.paths import private_folder
from space_kernels.errors import SpaceKernelsError

FORMAT = 1
FILES = ("vmlinux", "initramfs", "agent.disk", "root.disk")
MANIFEST = "manifest.json"
_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,62}")


class GuestKernel(msgspec.Struct, frozen=True):
    """The Jupyter kernel inside an image, in the words of its kernelspec."""

    argv: tuple[str, ...]
    language: str
    env: dict[str, str] = {}
    interrupt_mode: str = "signal"


class Manifest(msgspec.Struct, frozen=True):
    format: int
    kernel: GuestKernel
    sha256: dict[str, str]
    recipe: str  # a digest of the inputs if `setup` built it, and empty if a user did


class _Versioned(msgspec.Struct):
    format: int


@dataclass(frozen=True)
class Image:
    folder: Path
    manifest: Manifest

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def size(self) -> int:
        return sum((self.folder / name).stat().st_size for name in FILES)


def read_manifest(data: bytes, origin: str) -> Manifest:
    try:
        if (found := msgspec.json.decode(data, type=_Versioned).format) != FORMAT:
            raise SpaceKernelsError(
                f"{origin} has image format {found}, and this release reads format {FORMAT}.",
                "Upgrade space-kernels.",
            )
        return msgspec.json.decode(data, type=Manifest)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise SpaceKernelsError(
            f"{origin} has a damaged manifest ({error}).", "Build or import it again."
        ) from error


class Library:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _link(self, name: str) -> Path:
        if not _NAME.fullmatch(name):
            raise SpaceKernelsError(
                f"{name!r} cannot name an image.",
                "Use lower-case letters, digits, dots, hyphens and underscores.",
            )
        return self._folder / "names" / name

    def names(self) -> list[str]:
        return sorted(path.name for path in self._folder.glob("names/*") if path.exists())

    def find(self, name: str) -> Image | None:
        folder = self._link(name).resolve()
        try:
            data = (folder / MANIFEST).read_bytes()
        except FileNotFoundError:
            return None
        return Image(folder, read_manifest(data, f"The image {name!r}"))

    def get(self, name: str) -> Image:
        if image := self.find(name):
            return image
        if name == "default":
            raise SpaceKernelsError("The default image is not built.", "Run: space-kernels setup")
        raise SpaceKernelsError(
            f"There is no image named {name!r}.",
            f"Build it with `space-kernels image build`, or use one of: {self.names()}.",
        )

    @contextmanager
    def draft(self, name: str) -> Iterator[Path]:
        """A folder to fill and pass to `publish`. A failure leaves the old image as it was."""
        private_folder(self._link(name).parent)
        with files.locked(self._folder / "lock"):
            try:
                yield Path(tempfile.mkdtemp(dir=self._folder, prefix="draft-"))
            finally:
                self._sweep()

    def publish(self, name: str, draft: Path, kernel: GuestKernel, recipe: str = "") -> Image:
        digests = {file: files.sha256_of(draft / file) for file in FILES}
        manifest = msgspec.json.encode(Manifest(FORMAT, kernel, digests, recipe))
        (draft / MANIFEST).write_bytes(manifest)
        folder = self._folder / hashlib.sha256(manifest).hexdigest()[:16]
        if not folder.exists():
            files.publish_folder(draft, folder)
        pending = self._folder / "link"
        pending.unlink(missing_ok=True)
        pending.symlink_to(f"../{folder.name}")
        os.replace(pending, self._link(name))
        return self.get(name)

    def remove(self, name: str) -> None:
        if not self._link(name).is_symlink():
            self.get(name)
        with self.draft(name):
            self._link(name).unlink()

    def _sweep(self) -> None:
        # Templates and snapshots hold hard links, so they outlive their image's folder.
        kept = {"names", *(link.resolve().name for link in self._folder.glob("names/*"))}
        for path in self._folder.iterdir():
            if path.is_dir() and path.name not in kept:
                shutil.rmtree(path)
