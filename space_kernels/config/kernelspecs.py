"""One kernelspec per profile. It names only the profile, so it grants nothing."""

import contextlib
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jupyter_core.paths import jupyter_data_dir

from space_kernels.base import files
from space_kernels.config.settings import Profile

PROVISIONER = "space-provisioner"


def kernelspec(profile: Profile, language: str, *, emulated: bool) -> dict[str, Any]:
    return {
        "argv": [],  # without the provisioner, nothing can run on the host instead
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


def folder() -> Path:
    return Path(jupyter_data_dir()) / "kernels"


def is_sandboxed(metadata: Mapping[str, Any]) -> bool:
    stanza = metadata.get("kernel_provisioner")
    return isinstance(stanza, dict) and stanza.get("provisioner_name") == PROVISIONER


def installed() -> set[str]:
    """The profiles that have a kernelspec of ours."""
    profiles = set()
    for path in folder().glob("space-*/kernel.json"):
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):  # not ours
            if is_sandboxed(json.loads(path.read_bytes())["metadata"]):
                profiles.add(path.parent.name.removeprefix("space-"))
    return profiles


def install(specs: Mapping[str, dict[str, Any]]) -> None:
    """Make ours exactly `specs`, given by profile."""
    for name in installed() - specs.keys():
        shutil.rmtree(folder() / f"space-{name}")
    for name, spec in specs.items():
        target = folder() / f"space-{name}"
        target.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(Path(__file__).with_name("logo.svg"), target / "logo-svg.svg")
        files.write_atomically(target / "kernel.json", json.dumps(spec, indent=1).encode(), 0o644)
