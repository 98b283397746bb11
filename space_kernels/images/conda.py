"""An image whose Python comes from conda's packages: what it holds, and its active environment."""

import re
import shlex
import shutil
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from space_kernels.errors import SpaceKernelsError
from space_kernels.images import host_settings, micromamba
from space_kernels.images.environment_file import Environment

ACTIVATED = "/opt/space/activated"  # conda.sh leaves the output of `env -0` here
OLDEST_PYTHON = (3, 8)  # that guest/launcher.py runs on
_NAME = re.compile(r"(?:\S*::)?([\w.-]*)")
_OF_THE_SHELL = ("HOME", "LANG", "OLDPWD", "PS1", "PWD", "SHLVL", "_")


def _name(spec: str) -> str:
    match = _NAME.match(spec.strip())
    return match[1].lower() if match else ""


def _require_python(version: str) -> None:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_PYTHON:
        raise SpaceKernelsError(
            f"A kernel cannot run on Python {version}.",
            "Give --python {}.{} or later.".format(*OLDEST_PYTHON),
        )


def plan(
    file: Environment | None, python: str | None, requirements: str, warn: Callable[[str], None]
) -> Environment | None:
    """What to take from conda, given `--conda`, `--python` and all that pip will install."""
    if python is not None:
        if not re.fullmatch(r"[0-9]+\.[0-9]+(\.[0-9]+)?", python):
            raise SpaceKernelsError(
                f"{python!r} is not a version of Python.", "Give one such as 3.12 or 3.12.8."
            )
        _require_python(python)
    if file is None:
        from_debian = python in (None, host_settings.PYTHON)
        return None if from_debian else Environment((f"python={python}", "pip"))
    specs = list(file.specs)
    if python:
        for spec in specs:
            if _name(spec) == "python" and spec not in ("python", f"python={python}"):
                warn(f"--python {python} takes the place of {spec}.")
        specs = [f"python={python}", *(spec for spec in specs if _name(spec) != "python")]
    named = {_name(spec) for spec in specs}
    specs += [] if "pip" in named else ["pip"]
    named |= {_name(line) for line in requirements.splitlines()}
    specs += [name for name in ("ipykernel", "psutil") if name not in named]
    return replace(file, specs=tuple(specs))


def stage(folder: Path, environment: Environment, program: Path) -> None:
    """Add all that conda.sh needs to `folder`. `program` is micromamba."""
    cache = folder.resolve() / "cache"
    packages = micromamba.download(program, environment.specs, environment.channels, cache)
    for package in packages:
        if package.name == "python":
            _require_python(package.version)
    (folder / "conda").mkdir()
    # The cache's layout varies with micromamba's release.
    archives = {path.name: path for path in _archives(cache)}
    for package in packages:
        archives[package.file].rename(folder / "conda" / package.file)
    shutil.rmtree(cache)
    listing = "".join(f"file:///build/conda/{package.file}\n" for package in packages)
    (folder / "conda-packages.txt").write_text("@EXPLICIT\n" + listing)
    exports = (
        f"export {name}={shlex.quote(text)}\n" for name, text in environment.variables.items()
    )
    (folder / "activate.sh").write_text("".join(exports), "utf-8")
    shutil.copy(program, folder / "micromamba")


def _archives(folder: Path) -> Iterable[Path]:
    for path in folder.iterdir():
        if path.is_file():
            yield path
        elif not (path / "info/index.json").exists():  # an unpacked package may hold any name
            yield from _archives(path)


def active_variables(environment: Environment, activated: bytes) -> dict[str, str]:
    """The kernel's variables, from what the file ACTIVATED holds."""
    entries = activated.decode(errors="replace").split("\0")
    variables = dict(entry.split("=", 1) for entry in entries if "=" in entry)
    if "CONDA_PREFIX" not in variables:
        raise SpaceKernelsError(
            "The conda environment could not be activated.",
            "Remove the package whose script in etc/conda/activate.d ends the shell.",
        )
    folders = (each for each in variables["PATH"].split(":") if not each.startswith("/build/"))
    variables["PATH"] = ":".join(dict.fromkeys(folders))
    if environment.name:
        variables["CONDA_DEFAULT_ENV"] = environment.name
    kept = {name: text for name, text in variables.items() if name not in _OF_THE_SHELL}
    return kept | environment.variables
