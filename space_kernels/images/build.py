"""Builds an image from Debian packages and Python requirements."""

import hashlib
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from space_kernels.images import bootstrap, host_settings, runtime
from space_kernels.images.library import GuestKernel, Image, Library
from space_kernels.programs import Progress

PYTHON = "/opt/space/python/bin/python"
SEARCH_PATH = "/opt/space/python/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_BASE_PACKAGES = ("ca-certificates", "curl", "git", "procps", "python3", "python3-venv", "tzdata")
_IPYKERNEL = GuestKernel(
    (PYTHON, "-m", "ipykernel_launcher", "-f", "{connection_file}"),
    "python",
    {"PATH": SEARCH_PATH, "VIRTUAL_ENV": "/opt/space/python"},
)


@dataclass(frozen=True)
class Recipe:
    requirements: str
    apt: tuple[str, ...] = ()

    @property
    def digest(self) -> str:
        scripts = [path.read_text() for path in sorted(bootstrap.RECIPES.glob("*.sh"))]
        inputs = (self, host_settings.SUITE, _BASE_PACKAGES, _IPYKERNEL, runtime.MODULES, scripts)
        return hashlib.sha256(repr(inputs).encode()).hexdigest()


def default_recipe() -> Recipe:
    return Recipe((bootstrap.RECIPES / "default.txt").read_text())


def build_image(
    library: Library, name: str, recipe: Recipe, progress: Progress, *, recorded_as: str = ""
) -> Image:
    bootstrap.check_host()
    with library.draft(name) as draft:
        build_root(draft, recipe, progress)
        runtime.build_runtime(draft, progress)
        return library.publish(name, draft, _IPYKERNEL, recorded_as)


def build_root(folder: Path, recipe: Recipe, progress: Progress) -> None:
    """Write root.disk into `folder`."""
    stage, tar = folder / "stage", folder / "root.tar"
    stage.mkdir()
    (stage / "requirements.txt").write_text(recipe.requirements)
    shutil.copy(bootstrap.RECIPES / "image.sh", stage)
    variables, ca_bundle = host_settings.pip_settings()
    if ca_bundle:
        shutil.copy(ca_bundle, stage / "ca.pem")
        variables["PIP_CERT"] = "/build/ca.pem"
    # A file, because an index's address may hold a password and arguments are public.
    (stage / "pip.env").write_text(
        "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
    )
    proxies = " ".join(
        f'{name}="${{{name}:-${name.upper()}}}"'
        for name in ("http_proxy", "https_proxy", "no_proxy")
    )
    options = [
        "--variant=apt",
        "--include=" + ",".join(_BASE_PACKAGES + recipe.apt),
        '--customize-hook=mkdir "$1/build" && cp /etc/hosts "$1/etc/hosts"',
        f"--customize-hook=sync-in {shlex.quote(str(stage))} /build",
        f'--customize-hook=env -i PATH={SEARCH_PATH} HOME=/root LANG=C.UTF-8 {proxies} chroot "$1"'
        " sh -c '. /build/pip.env; . /build/image.sh'",
    ]
    bootstrap.debian_tar("Building the image", tar, options, {}, progress)
    progress("Packing the disk")
    bootstrap.squash(tar, folder / "root.disk")
    tar.unlink()
    shutil.rmtree(stage)
