"""One kernelspec per profile. It names only the profile, so it grants nothing."""

import contextlib
import json
import os
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jupyter_core.paths import jupyter_data_dir

from space_kernels.base import files
from space_kernels.config.settings import Profile

PROVISIONER = "space-provisioner"
# They choose the daemon, and an editor that was not started from the user's shell lacks them.
_REMEMBERED = ("SPACE_KERNELS_HOME", "SPACE_KERNELS_SOCKET")
_XDG = ("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME")  # they count only if absolute


def kernelspec(profile: Profile, language: str, *, emulated: bool) -> dict[str, Any]:
    return {
        "argv": [],  # `install` gives it, since a system daemon does not know its user's Python
        "display_name": profile.display_name + (" [emulated]" if emulated else ""),
        "language": language,
        "interrupt_mode": "signal",
        "metadata": {
            "debugger": language == "python",
            "kernel_provisioner": {
                "provisioner_name": PROVISIONER,
                "config": {"profile": profile.name},
            },
        },
    }


def _start_script(profile: str) -> str:
    """What `argv` runs. It can start nothing but the bridge to a VM.

    It is a script because of VS Code. That wants ipykernel in any Python that `argv` begins with,
    and renames a kernel whose `argv` has more than two words.
    """
    given = {name: value for name in _REMEMBERED if (value := os.environ.get(name))}
    paths = {name: os.path.abspath(os.path.expanduser(value)) for name, value in given.items()}
    paths |= {name: os.environ[name] for name in _XDG if os.path.isabs(os.environ.get(name, ""))}
    places = [*filter(os.path.isabs, os.environ.get("PYTHONPATH", "").split(":"))]
    if Path(__file__).parents[2] in map(Path, places):  # that is how this package is installed
        paths["PYTHONPATH"] = ":".join(places)
    command = [sys.executable, "-P", "-m", "space_kernels.bridge.main", profile]
    lines = [
        "#!/bin/sh",
        "# An editor may point this at the project, where a kernel can write.",
        "unset PYTHONPATH",
        *(f"export {name}={shlex.quote(path)}" for name, path in paths.items()),
        f'exec {shlex.join(command)} "$@"',
    ]
    return "\n".join(lines) + "\n"


def folder() -> Path:
    return Path(jupyter_data_dir()) / "kernels"


def is_sandboxed(metadata: Mapping[str, Any]) -> bool:
    stanza = metadata.get("kernel_provisioner")
    return isinstance(stanza, dict) and stanza.get("provisioner_name") == PROVISIONER


def installed() -> dict[str, dict[str, Any]]:
    """Our kernelspecs, by profile."""
    specs = {}
    for path in folder().glob("space-*/kernel.json"):
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):  # not ours
            if is_sandboxed((spec := json.loads(path.read_bytes()))["metadata"]):
                specs[path.parent.name.removeprefix("space-")] = spec
    return specs


def install(specs: Mapping[str, dict[str, Any]]) -> None:
    """Make ours exactly `specs`, given by profile."""
    for name in installed().keys() - specs.keys():
        shutil.rmtree(folder() / f"space-{name}")
    for name, spec in specs.items():
        target = folder() / f"space-{name}"
        target.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(Path(__file__).with_name("logo.svg"), target / "logo-svg.svg")
        files.write_atomically(target / "start", os.fsencode(_start_script(name)), 0o755)
        spec = spec | {"argv": [str(target.absolute() / "start"), "{connection_file}"]}
        files.write_atomically(target / "kernel.json", json.dumps(spec, indent=1).encode(), 0o644)
