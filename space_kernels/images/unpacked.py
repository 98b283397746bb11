"""Builds disks with neither root nor a user namespace, as inside a container's build.

Nothing can enter the new tree then, so Debian's packages are only unpacked, the little that their
install scripts must do is done here, and the tree's Python runs through its own dynamic loader.
"""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from space_kernels.base import programs
from space_kernels.base.programs import Progress
from space_kernels.images import bootstrap, host_settings

_LIBRARIES = "usr/lib/x86_64-linux-gnu"
_PYTHON = "usr/bin/python3"
_VENV = "opt/space/python"
_TAKEN_FOR_GRANTED = ("mawk", "libstdc++6")  # by scripts, and by wheels
_COPIES = {
    "etc/passwd": "usr/share/base-passwd/passwd.master",
    "etc/group": "usr/share/base-passwd/group.master",
    "etc/nsswitch.conf": "usr/share/libc-bin/nsswitch.conf",
}
_ALTERNATIVES = {"awk": "mawk", "which": "which.debianutils", "pager": "more"}


def _python(root: Path, python: str = _PYTHON) -> list[str | Path]:
    loader = root / _LIBRARIES / "ld-linux-x86-64.so.2"
    return [loader, "--library-path", root / _LIBRARIES, root / python, "-I", "-B"]


def compile_bytecode(root: Path, *folders: str) -> None:
    # Its result is ignored, since some packages ship broken samples.
    script = (
        "import compileall, sys\n"
        "for folder in sys.argv[2:]:\n"
        "    compileall.compile_dir(folder, quiet=2, stripdir=sys.argv[1], prependdir='/')"
    )
    command = [*_python(root), "-c", script, root, *(root / folder for folder in folders)]
    programs.run("Compiling bytecode", command)


def _configure(root: Path) -> None:
    for target, source in _COPIES.items():
        shutil.copy(root / source, root / target)
    for name, program in _ALTERNATIVES.items():
        (root / "usr/bin" / name).symlink_to(program)
    authorities = sorted(root.glob("usr/share/ca-certificates/mozilla/*.crt"))
    bundle = b"".join(path.read_bytes().rstrip() + b"\n" for path in authorities)
    (root / "etc/ssl/certs/ca-certificates.crt").write_bytes(bundle)
    programs.run("Listing the libraries", [root / "usr/sbin/ldconfig", "-r", root])
    shutil.rmtree(root / "dev", ignore_errors=True)


def _install(root: Path, requirements: Sequence[str], progress: Progress) -> None:
    programs.run("Making the venv", [*_python(root), "-m", "venv", "--without-pip", root / _VENV])
    wheel = next(root.glob("usr/share/python-wheels/pip-*.whl"))
    variables, ca_bundle = host_settings.pip_settings()
    if ca_bundle:
        variables["PIP_CERT"] = str(ca_bundle)
    listing = root / "requirements.txt"
    for text in (wheel.as_uri(), *requirements):
        listing.write_text(text, "utf-8")
        programs.run(
            "Installing the Python packages",
            [
                *(*_python(root, f"{_VENV}/bin/python"), wheel / "pip", "install", "--no-input"),
                *("--disable-pip-version-check", "--no-cache-dir", "--progress-bar=off"),
                *("--no-compile", "--only-binary=:all:", "--requirement", listing),
            ],
            fix="A build with no user namespace can install only wheels. The last output follows.",
            progress=progress,
            env=variables | {"PIP_CONFIG_FILE": os.devnull},
        )
    listing.unlink()


def _relocate(root: Path) -> None:
    """Make the venv refer to the paths that the guest will see."""
    for path in (root / _VENV / "pyvenv.cfg", *(root / _VENV / "bin").iterdir()):
        if path.is_symlink():
            target = os.readlink(path).removeprefix(str(root))
            path.unlink()
            path.symlink_to(target)
        elif path.is_file() and b"\0" not in (text := path.read_bytes()):
            path.write_bytes(text.replace(bytes(root), b""))


def build_root(
    folder: Path, packages: Sequence[str], requirements: Sequence[str], progress: Progress
) -> None:
    """Write root.disk into `folder`."""
    root = folder.resolve() / "root"
    options = ["--include=?essential", "--include=" + ",".join((*_TAKEN_FOR_GRANTED, *packages))]
    bootstrap.mmdebstrap("Building the image", root, [*bootstrap.AS_FILES, *options], {}, progress)
    _configure(root)
    _install(root, requirements, progress)
    progress("Compiling bytecode")
    compile_bytecode(root, "usr/lib", f"{_VENV}/lib")
    _relocate(root)
    progress("Packing the disk")
    bootstrap.squash_folder(root, folder / "root.disk")
    shutil.rmtree(root)
