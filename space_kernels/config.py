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
    env: dict[str, str] = field(default_factory=dict)
    pass_env: tuple[str, ...] = ()
    workspace: str = "rw"
    workspace_root: str = "notebook"
    workspace_show: tuple[str, ...] = ()
    # In seconds. Zero turns the first two off.
    idle_suspend: float = 1800.0
    checkpoint_every: float = 60.0
    keep: float = 7 * 86400.0


@dataclass(frozen=True)
class Snapshots:
    store: Path | None = None
    key: str | None = None
    quota: int = 20 * GIB


DEFAULT_PRELOAD = ("numpy", "pandas", "matplotlib")
BUILT_IN = {"python": Profile("python", "Python (microVM)")}


@dataclass(frozen=True)
class Config:
    vmm: str = "auto"
    firecracker: Path | None = None
    profiles: Mapping[str, Profile] = field(default_factory=lambda: BUILT_IN)
    snapshots: Snapshots = Snapshots()
    private_paths: tuple[str, ...] = ()  # all that the file names, which no workspace may show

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
    "idle_suspend": values.duration(can_be_off=True),
    "checkpoint_every": values.duration(can_be_off=True),
    "keep": values.duration(can_be_off=False),
    "workspace": values.choice("rw", "ro", "none"),
    "workspace_root": values.choice("notebook", "project"),
    "workspace_show": values.list_of(values.matching(r"\.(?!\.$)[^/*]+", 'a name such as ".git"')),
}
_profile_name = values.matching(
    r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", "letters, digits, dots, hyphens and underscores"
)
_local_path = values.matching(r"(?!\w+://)[^\x00-\x1f]+", "a path on this host")
_key_setting = values.matching(
    r"(file|command|vault):.+", '"file:PATH", "command:..." or "vault:NAME"'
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

    named: list[str] = []

    def path(value: object, place: str) -> Path:
        found = folder / Path(_local_path(value, place)).expanduser()
        named.append(str(found))
        return found

    def key(value: object, place: str) -> str:
        kind, _, rest = _key_setting(value, place).partition(":")
        if kind == "file":
            path(rest, place)
        return f"{kind}:{rest}"

    def snapshots(value: object, place: str) -> Snapshots:
        readers = {"store": path, "key": key, "quota": values.size(least=MIB)}
        return Snapshots(**values.fields(value, place, readers))

    readers: dict[str, values.Reader] = {
        "vmm": values.choice("auto", "firecracker", "qemu"),
        "firecracker": path,
        "profiles": _profiles,
        "snapshots": snapshots,
    }
    settings = values.fields(values.parse_toml(data), "", readers)
    return Config(**settings, private_paths=tuple(named))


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
