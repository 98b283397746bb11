"""config.toml: the choice of VMM, and the profiles that become kernelspecs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from space_kernels import config_values as values
from space_kernels.errors import SpaceKernelsError
from space_kernels.units import GIB, MIB


@dataclass(frozen=True)
class Profile:
    name: str
    display_name: str
    image: str = "default"
    vcpus: int = 2
    memory: int = 2 * GIB
    disk: int = 10 * GIB
    preload: tuple[str, ...] | None = None  # None: those of DEFAULT_PRELOAD that the image has
    pool: int = 2
    env: Mapping[str, str] = field(default_factory=dict)
    pass_env: tuple[str, ...] = ()
    workspace: str = "rw"
    workspace_root: str = "notebook"
    workspace_show: tuple[str, ...] = ()


DEFAULT_PRELOAD = ("numpy", "pandas", "matplotlib")
BUILT_IN = {"python": Profile("python", "Python (microVM)")}


@dataclass(frozen=True)
class Config:
    vmm: str = "auto"
    firecracker: Path | None = None
    profiles: Mapping[str, Profile] = field(default_factory=lambda: BUILT_IN)

    def profile(self, name: str) -> Profile:
        if name.lower() not in self.profiles:
            raise SpaceKernelsError(
                f"There is no profile named {name!r} in config.toml.",
                values.suggestion(name, self.profiles),
            )
        return self.profiles[name.lower()]


_PROFILE_KEYS: dict[str, values.Reader] = {
    "display_name": values.text,
    "image": values.text,
    "vcpus": values.whole_number(1, 32),
    "memory": values.size(least=256 * MIB),
    "disk": values.size(least=64 * MIB),
    "preload": values.list_of(values.matching(r"\w+(\.\w+)*", 'a module name, such as "numpy"')),
    "pool": values.whole_number(0, 64),
    "env": values.environment,
    "pass_env": values.list_of(values.variable_name),
    "workspace": values.choice("rw", "ro", "none"),
    "workspace_root": values.choice("notebook", "project"),
    "workspace_show": values.list_of(values.matching(r"\.(?!\.$)[^/*]+", 'a name such as ".git"')),
}
_profile_name = values.matching(
    r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", "letters, digits, dots, hyphens and underscores"
)


def _profiles(value: object, place: str) -> dict[str, Profile]:
    given: dict[str, Profile] = {}
    for spelt, settings in values.table(value, place).items():
        name = _profile_name(spelt, "A profile's name").lower()  # Jupyter ignores case
        if name in given:
            raise SpaceKernelsError(f"Two profiles are named {name!r}.", "Rename one of them.")
        base = BUILT_IN.get(name) or Profile(name, f"{spelt} (microVM)")
        given[name] = replace(base, **values.fields(settings, f"{place}.{spelt}", _PROFILE_KEYS))
    return BUILT_IN | given


def parse_config(data: bytes, folder: Path) -> Config:
    """Paths in the file are relative to `folder`."""

    def path(value: object, place: str) -> Path:
        return folder / Path(values.text(value, place)).expanduser()

    readers: dict[str, values.Reader] = {
        "vmm": values.choice("auto", "firecracker", "qemu"),
        "firecracker": path,
        "profiles": _profiles,
    }
    return Config(**values.fields(values.parse_toml(data), "", readers))


def load_config(file: Path) -> Config:
    try:
        return parse_config(file.read_bytes(), file.parent)
    except FileNotFoundError:
        return Config()
    except OSError as error:
        raise SpaceKernelsError(
            f"Cannot read {file}: {error.strerror}.", "Make it a file that you can read."
        ) from error
    except SpaceKernelsError as error:
        raise SpaceKernelsError(f"{file}: {error.cause}", error.fix) from error
