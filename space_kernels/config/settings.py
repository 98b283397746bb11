"""config.toml: the choice of VMM, and the profiles that become kernelspecs."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from space_kernels.base import values
from space_kernels.base.units import GIB, MIB
from space_kernels.config.mounts import Mount, read_mounts
from space_kernels.config.system import ACCESS_KEYS, Access, System, read_system, rules
from space_kernels.egress.rules import PACKAGE_INDEX
from space_kernels.egress.secrets import Secret, read_secrets
from space_kernels.egress.settings import Settings, read_network
from space_kernels.errors import NotFound, SpaceKernelsError
from space_kernels.snapshots.settings import Snapshots, read_snapshots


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
    # Rules in their written form, which is also how snapshots keep them.
    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    package_index: bool = False
    mounts: tuple[Mount, ...] = ()
    undo: bool | None = None  # None: for notebooks under a Jupyter server

    @property
    def reads_index(self) -> bool:
        is_allowed = self.package_index or PACKAGE_INDEX in self.allow
        return is_allowed and PACKAGE_INDEX not in self.deny


DEFAULT_PRELOAD = ("numpy", "pandas", "matplotlib")
BUILT_IN = {
    "python": Profile("python", "Python (microVM)"),
    "python-pip": Profile("python-pip", "Python with pip (microVM)", pool=1, package_index=True),
}


@dataclass(frozen=True)
class Config:
    vmm: str = "auto"
    firecracker: Path | None = None
    profiles: Mapping[str, Profile] = field(default_factory=lambda: BUILT_IN)
    snapshots: Snapshots = field(default_factory=Snapshots)
    network: Settings = field(default_factory=Settings)
    secrets: Mapping[str, tuple[Secret, ...]] = field(default_factory=dict)  # by profile
    access: Mapping[str, Access] = field(default_factory=dict)  # by profile
    system: System = field(default_factory=System)
    private_paths: tuple[str, ...] = ()  # all that the file names, which no workspace may show
    made_in_code: Mapping[str, str] = field(
        default_factory=dict
    )  # those profiles' settings, as JSON

    def with_profiles_of(self, other: "Config") -> "Config":
        return replace(
            self,
            profiles={**self.profiles, **other.profiles},
            secrets={**self.secrets, **other.secrets},
            access={**self.access, **other.access},
            private_paths=(*self.private_paths, *other.private_paths),
            made_in_code={**self.made_in_code, **other.made_in_code},
        )

    def needs_network(self, profile: Profile) -> bool:
        return bool(profile.allow or profile.package_index or self.secrets.get(profile.name))

    def profile(self, name: str) -> Profile:
        if name.lower() not in self.profiles:
            raise NotFound(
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
    "allow": rules,
    "deny": rules,
    "package_index": values.switch,
    "workspace": values.choice("rw", "draft", "ro", "none"),
    "workspace_root": values.choice("notebook", "project"),
    "workspace_show": values.list_of(values.matching(r"\.(?!\.$)[^/*]+", 'a name such as ".git"')),
    "mounts": read_mounts,
    "undo": values.switch,
}
_profile_name = values.matching(
    r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", "letters, digits, dots, hyphens and underscores"
)
_local_path = values.matching(r"(?!\w+://)[^\x00-\x1f]+", "a path on this host")


class _Reader:
    """Reads one file, whose paths are relative to `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._named: list[Path] = []
        self._secrets: dict[str, tuple[Secret, ...]] = {}
        self._access: dict[str, Access] = {}

    def config(self, document: object) -> Config:
        readers: dict[str, values.Reader] = {
            "vmm": values.choice("auto", "firecracker", "qemu"),
            "firecracker": self._path,
            "profiles": self._profiles,
            "snapshots": functools.partial(read_snapshots, path=self._path, base=self._folder),
            "network": functools.partial(read_network, base=self._folder),
            "system": functools.partial(read_system, path=self._path),
        }
        settings = values.fields(document, "", readers)
        config = Config(**settings, secrets=self._secrets, access=self._access)
        secret_files = (secret.file for each in self._secrets.values() for secret in each)
        named = filter(None, (*self._named, *secret_files, config.network.ca_file))
        return replace(config, private_paths=tuple(map(str, named)))

    def _path(self, value: object, place: str) -> Path:
        try:
            self._named.append(self._folder / Path(_local_path(value, place)).expanduser())
        except RuntimeError:
            raise values.wrong(value, place, "the name of a user who exists after ~") from None
        return self._named[-1]

    def _profiles(self, value: object, place: str) -> dict[str, Profile]:
        readers = _PROFILE_KEYS | ACCESS_KEYS
        readers["secrets"] = functools.partial(read_secrets, base=self._folder)
        given: dict[str, Profile] = {}
        for spelt, table in values.table(value, place).items():
            name = _profile_name(spelt, "A profile's name").lower()  # Jupyter ignores case
            if name in given:
                raise SpaceKernelsError(f"Two profiles are named {name!r}.", "Rename one of them.")
            settings = values.fields(table, f"{place}.{spelt}", readers)
            self._secrets[name] = settings.pop("secrets", ())
            self._access[name] = Access(**{key: settings.pop(key, None) for key in ACCESS_KEYS})
            given[name] = replace(
                BUILT_IN.get(name) or Profile(name, f"{spelt} (microVM)"), **settings
            )
            for secret in self._secrets[name]:
                if secret.name in (*given[name].env, *given[name].pass_env):
                    raise SpaceKernelsError(
                        f"{place}.{spelt} has {secret.name} both as a secret and as a variable.",
                        "Take it out of env and pass_env, which would give the kernel its value.",
                    )
        return BUILT_IN | given


@functools.lru_cache(maxsize=4)  # the daemon reads the file at every start
def parse_config(data: bytes, folder: Path) -> Config:
    return _Reader(folder).config(values.parse_toml(data))


def parse_profile(name: str, settings: str, folder: Path) -> Config:
    """A config with only this profile, whose `settings` are its table as JSON."""
    config = _Reader(folder).config({"profiles": {name: {"pool": 0, **json.loads(settings)}}})
    return replace(config, profiles={name: config.profiles[name]}, made_in_code={name: settings})


def read_config(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except FileNotFoundError:
        return b""
    except OSError as error:
        raise SpaceKernelsError(
            f"Cannot read {file}: {error.strerror}.", "Make it a file that you can read."
        ) from error


def load_config(file: Path, data: bytes | None = None) -> Config:
    data = read_config(file) if data is None else data
    try:
        return parse_config(data, file.parent)
    except SpaceKernelsError as error:
        raise SpaceKernelsError(f"{file}: {error.cause}", error.fix) from error
