"""Builds an image from Debian packages and Python requirements."""

import hashlib
import os
import re
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from space_kernels.base.paths import Paths
from space_kernels.base.programs import Progress
from space_kernels.errors import SpaceKernelsError
from space_kernels.images import bootstrap, conda, host_settings, micromamba, runtime, unpacked
from space_kernels.images.environment_file import Environment
from space_kernels.images.kernelspec import find_kernel, read_file
from space_kernels.images.library import Image, Library
from space_kernels.images.requirements import Attachments, in_place, projects

SEARCH_PATH = "/opt/space/python/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_ENVIRONMENT = {"PATH": SEARCH_PATH, "VIRTUAL_ENV": "/opt/space/python"}
_BASE_PACKAGES = ("ca-certificates", "curl", "git", "procps", "python3", "python3-venv", "tzdata")
_MINIMAL = "ipykernel\npsutil\n"
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "no_proxy")
_DEBIAN_PACKAGE = re.compile(r"[a-z0-9][a-z0-9.+-]*(=[\w.+:~-]+)?")


@dataclass(frozen=True)
class Recipe:
    requirements: tuple[str, ...]  # the text of each file, installed in turn
    apt: tuple[str, ...] = ()
    commands: tuple[str, ...] = ()
    kernel: str | None = None
    attachments: Attachments = field(default_factory=dict)
    # Left out of the repr, so that it plays no part in the digest of an image that has none.
    conda: Environment | None = field(default=None, repr=False)

    @property
    def script(self) -> Path:
        return bootstrap.RECIPES / ("conda.sh" if self.conda else "image.sh")

    @property
    def digest(self) -> str:
        scripts = [path.read_text() for path in (self.script, bootstrap.RECIPES / "runtime.sh")]
        inputs = (self, host_settings.SUITE, _BASE_PACKAGES, _ENVIRONMENT, runtime.MODULES, scripts)
        return hashlib.sha256(
            repr((*inputs, self.conda) if self.conda else inputs).encode()
        ).hexdigest()


def default_recipe() -> Recipe:
    return Recipe(((bootstrap.RECIPES / "default.txt").read_text(),))


def user_recipe(
    requirements: str,
    attachments: Attachments,
    apt: Sequence[str],
    commands: Sequence[str],
    kernel: str | None,
    *,
    minimal: bool,
    environment: Environment | None = None,
) -> Recipe:
    packages = tuple(name for words in apt for name in words.replace(",", " ").split())
    for name in packages:
        if not _DEBIAN_PACKAGE.fullmatch(name):
            raise SpaceKernelsError(
                f"{name!r} cannot be a Debian package.", "Use names such as graphviz or libpq5."
            )
    # Ours come second and unpinned, so that the user's versions stand. The pins are for one Python.
    base = "default.in" if requirements or environment else "default.txt"
    ours = _MINIMAL if minimal else (bootstrap.RECIPES / base).read_text()
    texts = tuple(filter(None, (requirements, ours)))
    return Recipe(texts, packages, tuple(commands), kernel, attachments, environment)


def build_image(
    library: Library, name: str, recipe: Recipe, progress: Progress, *, recorded_as: str = ""
) -> Image:
    bootstrap.check_host()
    obstacle = bootstrap.chroot_obstacle()
    if obstacle and (recipe.apt or recipe.commands or recipe.conda or projects(recipe.attachments)):
        raise obstacle
    with library.draft(name) as draft:
        if obstacle:
            texts = [in_place(text, recipe.attachments) for text in recipe.requirements]
            unpacked.build_root(draft, _BASE_PACKAGES, texts, progress)
        else:
            build_root(draft, recipe, progress)
        disk, variables = draft / "root.disk", _ENVIRONMENT
        if recipe.conda:
            variables = conda.active_variables(recipe.conda, read_file(disk, conda.ACTIVATED))
        kernel = find_kernel(disk, recipe.kernel, variables)
        runtime.build_runtime(draft, progress)
        return library.publish(name, draft, kernel, recorded_as)


def _stage(folder: Path, recipe: Recipe) -> None:
    """Fill what the image sees as /build while it is being built."""
    folder.mkdir()
    shutil.copy(recipe.script, folder / "image.sh")
    for number, text in enumerate(recipe.requirements):
        (folder / f"requirements-{number}.txt").write_text(text, "utf-8")
    (folder / "commands.sh").write_text("\n".join(recipe.commands))
    for name, source in recipe.attachments.items():
        (folder / name).parent.mkdir(parents=True)
        if source.is_dir():
            ignored = shutil.ignore_patterns(".venv", "venv", "node_modules")
            shutil.copytree(source, folder / name, symlinks=True, ignore=ignored)
        else:
            shutil.copy(source, folder / name)
    variables, ca_bundle = host_settings.pip_settings()
    if ca_bundle:
        shutil.copy(ca_bundle, folder / "ca.pem")
        variables |= dict.fromkeys(("PIP_CERT", "GIT_SSL_CAINFO"), "/build/ca.pem")
    for name in _PROXY_VARIABLES:
        if value := os.environ.get(name) or os.environ.get(name.upper()):
            variables[name] = value
    # A file, because an index's address may hold a password and arguments are public.
    (folder / "pip.env").write_text(
        "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
    )


def build_root(folder: Path, recipe: Recipe, progress: Progress) -> None:
    """Write root.disk into `folder`."""
    stage, tar = folder / "stage", folder / "root.tar"
    _stage(stage, recipe)
    packages, shell = list(_BASE_PACKAGES), "bash" if recipe.conda else "sh"
    if recipe.conda:
        progress("Solving and downloading the conda packages")
        conda.stage(stage, recipe.conda, micromamba.provide(Paths.from_environment().programs))
        packages = [name for name in packages if not name.startswith("python3")]
    options = [
        *bootstrap.AS_TAR,
        "--variant=apt",
        "--include=" + ",".join((*packages, *recipe.apt)),
        '--customize-hook=mkdir "$1/build" && cp /etc/hosts "$1/etc/hosts"',
        f"--customize-hook=sync-in {shlex.quote(str(stage))} /build",
        f'--customize-hook=env -i PATH={SEARCH_PATH} HOME=/root LANG=C.UTF-8 chroot "$1"'
        f" {shell} -c '. /build/pip.env; . /build/image.sh'",
    ]
    bootstrap.mmdebstrap("Building the image", tar, options, {}, progress)
    progress("Packing the disk")
    bootstrap.squash(tar, folder / "root.disk")
    tar.unlink()
    shutil.rmtree(stage)
