"""Moves images between hosts, and brings in OCI images."""

import json
import shutil
import tarfile
from pathlib import Path

from space_kernels.base import files, programs
from space_kernels.base.output_file import OutputFile
from space_kernels.base.programs import Progress
from space_kernels.errors import SpaceKernelsError
from space_kernels.images import bootstrap, runtime
from space_kernels.images.kernelspec import find_kernel
from space_kernels.images.library import FILES, MANIFEST, Image, Library, read_manifest

_OURS = "space-kernels-image.json"  # Docker's archives have a manifest.json of their own
_TRANSPORTS = ("docker://", "oci:", "oci-archive:", "docker-archive:", "containers-storage:")
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def export_image(image: Image, target: Path) -> None:
    with (
        OutputFile(target).writing() as file,
        tarfile.open(fileobj=file, mode="w|", dereference=True) as tar,
    ):
        tar.add(image.folder / MANIFEST, _OURS)
        for name in FILES:
            tar.add(image.folder / name, name)


def import_image(
    library: Library, name: str, source: str, kernel: str | None, progress: Progress
) -> Image:
    """`source` is an exported image, an OCI or Docker archive or folder, or a reference."""
    path = Path(source)
    if path.is_dir():
        source = f"oci:{path}"
    elif path.exists():
        try:
            with tarfile.open(path) as tar:
                members = {member.removeprefix("./") for member in tar.getnames()}
                if _OURS in members:
                    return _import_exported(library, name, tar, source)
        except (tarfile.TarError, EOFError, KeyError) as error:
            raise SpaceKernelsError(
                f"{source} is not a whole image archive.", "Export or copy it again."
            ) from error
        source = f"{'oci' if 'oci-layout' in members else 'docker'}-archive:{path}"
    elif source.startswith((".", "/")) or source.endswith((".tar", ".tgz", ".gz")):
        raise SpaceKernelsError(f"There is no file {source}.", "Check the path.")
    elif not source.startswith(_TRANSPORTS):
        source = f"docker://{source}"
    return _import_oci(library, name, source, kernel, progress)


def _import_exported(library: Library, name: str, tar: tarfile.TarFile, origin: str) -> Image:
    with library.draft(name) as draft:
        for member in (_OURS, *FILES):
            if not (content := tar.extractfile(member)):
                raise KeyError(member)
            with (draft / member).open("wb") as file:
                shutil.copyfileobj(content, file)
        manifest = read_manifest((draft / _OURS).read_bytes(), origin)
        (draft / _OURS).unlink()
        for member in FILES:
            if files.sha256_of(draft / member) != manifest.sha256.get(member):
                raise SpaceKernelsError(
                    f"{member} in {origin} does not match its SHA-256.", "Export or copy it again."
                )
        return library.publish(name, draft, manifest.kernel)


def _import_oci(
    library: Library, name: str, source: str, kernel: str | None, progress: Progress
) -> Image:
    for tool in ("skopeo", "umoci", "mksquashfs"):
        programs.require(tool)
    with library.draft(name) as draft:
        layout, bundle = draft / "layout", draft / "bundle"
        programs.run(
            f"Fetching {source}",
            ["skopeo", "--override-arch=amd64", "copy", "--", source, f"oci:{layout}:image"],
            fix="Check the name, and `skopeo login` if it is private. The last output follows.",
            progress=progress,
        )
        progress("Unpacking the layers")
        try:
            unpack = ["umoci", "unpack", "--rootless", "--image", f"{layout}:image", str(bundle)]
            programs.run("Unpacking the layers", unpack)
        finally:
            if bundle.exists():  # or an ordinary user could neither read nor delete it
                programs.run("Unpacking the layers", ["chmod", "-R", "u+rwX,ug-s", bundle])
        bootstrap.squash_folder(bundle / "rootfs", draft / "root.disk")
        variables = json.loads((bundle / "config.json").read_bytes())["process"].get("env", [])
        env = {"PATH": _SYSTEM_PATH} | dict(each.partition("=")[::2] for each in variables)
        env.pop("HOME", None)  # the kernel runs as root, whoever the image had in mind
        shutil.rmtree(bundle)
        shutil.rmtree(layout)
        found = find_kernel(draft / "root.disk", kernel, env)
        _add_runtime(library, draft, progress)
        return library.publish(name, draft, found)


def _add_runtime(library: Library, draft: Path, progress: Progress) -> None:
    if default := library.find("default"):
        for name in runtime.FILES:
            files.link_or_copy(default.folder / name, draft / name)
    else:
        bootstrap.check_host()
        runtime.build_runtime(draft, progress)
