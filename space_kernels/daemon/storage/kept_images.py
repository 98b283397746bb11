"""Keeps the read-only disks and the Firecracker that a kernel's snapshots need.

The disks are hard links in a folder for each template, so they cost nothing until the image goes.
"""

import shutil
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from space_kernels.base import files
from space_kernels.base.paths import Paths, private_folder
from space_kernels.config.settings import Config
from space_kernels.daemon.storage.formats import VmSpec
from space_kernels.egress.authority import Authority
from space_kernels.errors import SpaceKernelsError
from space_kernels.snapshots.objects import explained
from space_kernels.snapshots.users import USERS
from space_kernels.vmm import base, choice, host

_PROGRAM, _CA = "firecracker", "authority.pem"
_FETCHING = "fetching-"
_KEPT = "The snapshot is kept, and `space-kernels export-disk` gives the guest's files."


def check_compatible(saved: dict[str, str], here: dict[str, str]) -> None:
    for name, then in saved.items():
        if (now := here.get(name)) != then:
            raise SpaceKernelsError(
                f"The snapshot was taken with the {name} {then!r}, and this host has {now!r}.",
                f"Resume it on a host like the first. {_KEPT}",
            )


class KeptImages:
    def __init__(self, root: Path, paths: Paths, fetch: Callable[[str, Path], bool]) -> None:
        """`fetch` fills a folder with a template's images from another host, if there are any."""
        self._root, self._paths, self._fetch = root, paths, fetch
        self._lock, self._fetching = threading.Lock(), threading.Lock()
        self._unrecorded: set[str] = set()  # fetched, perhaps for a fork that has no record yet

    def folder(self, spec: VmSpec) -> Path:
        return self._root / spec.template

    def keep(self, template: Path, vmm: base.Vmm) -> None:
        """Call this only once a record names the template, or a sweep may undo it."""
        with self._lock:
            if (self._root / template.name).exists():
                return
            draft = Path(tempfile.mkdtemp(dir=private_folder(self._root), prefix="draft-"))
            for name in base.READ_ONLY_DISKS:
                files.link_or_copy(template / name, draft / name)
            if vmm.name == _PROGRAM:
                # A copy, since a new release may be written over the old one in place.
                shutil.copy(vmm.program, draft / _PROGRAM)
            files.publish_folder(draft, self._root / template.name)

    def sweep(self, needed: Callable[[], Collection[str]]) -> None:
        with self._lock:
            kept = set(needed())
            self._unrecorded -= kept
            for folder in self._root.glob("*"):
                if folder.name.removeprefix(_FETCHING) not in kept | self._unrecorded:
                    files.remove_folder(folder)

    def files_of(self, template: str) -> dict[str, Path]:
        """All that another host needs to run the template's snapshots."""
        folder = self._root / template
        found = {name: folder / name for name in base.READ_ONLY_DISKS}
        for path in (folder / _PROGRAM, self._paths.data / "authority" / _CA, folder / _CA):
            if path.exists():
                found[path.name] = path
        return found

    def lookalikes(self, name: str) -> Iterator[Path]:
        yield from self._paths.images.glob(f"*/{name}")
        yield from self._paths.pinned.glob(f"*/{name}")
        yield from self._paths.data.glob(f"{USERS}/*/{self._root.name}/*/{name}")

    def authority(self, spec: VmSpec) -> Authority | None:
        """The one that the guest trusts, if its template was made on another host."""
        folder = self.folder(spec)
        return Authority(folder) if (folder / _CA).exists() else None

    def _fetch_if_absent(self, spec: VmSpec) -> bool:
        with self._fetching, explained("fetch the snapshot's image"):
            with self._lock:
                if (folder := self.folder(spec)).exists():
                    return True
                self._unrecorded.add(folder.name)
            draft = private_folder(self._root) / f"{_FETCHING}{folder.name}"
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(0o700)
            try:
                if self._fetch(folder.name, draft):
                    with self._lock:
                        if not folder.exists():
                            files.publish_folder(draft, folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
            return folder.exists()

    def vmm_for(self, spec: VmSpec, config: Config) -> base.Vmm:
        if config.vmm not in ("auto", spec.vmm):
            raise SpaceKernelsError(
                f"The snapshot is from {spec.vmm}, and config.toml asks for {config.vmm}.",
                f'Set vmm = "auto" to resume it. {_KEPT}',
            )
        if not (self.folder(spec).exists() or self._fetch_if_absent(spec)):
            raise SpaceKernelsError(
                f"The image that the snapshot runs on is gone from {self.folder(spec)}.",
                f"Put that folder back. {_KEPT}",
            )
        if spec.vmm == _PROGRAM and (obstacle := host.kvm_obstacle()):
            raise SpaceKernelsError(obstacle.cause, f"{obstacle.fix} {_KEPT}")
        vmm = choice.open_vmm(spec.vmm, self.folder(spec) / _PROGRAM)
        check_compatible(spec.fingerprint, vmm.fingerprint)
        return vmm
