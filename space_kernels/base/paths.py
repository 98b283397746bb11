"""Where state lives: the XDG folders, or one folder under SPACE_KERNELS_HOME."""

import hashlib
import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from space_kernels.errors import SpaceKernelsError

SYSTEM_VARIABLE = "SPACE_KERNELS_SYSTEM"
# A Unix socket's path holds 107 bytes, and the names below this folder need 20.
_LONGEST_SOCKET_FOLDER = 85


def _inside(folder: str, name: str) -> cached_property[Path]:
    return cached_property(lambda paths: Path(getattr(paths, folder), name))


@dataclass(frozen=True)
class Paths:
    config: Path
    data: Path
    state: Path
    public_socket: Path | None = None  # where a system daemon's users reach it

    config_file = _inside("config", "config.toml")
    images = _inside("data", "images")
    templates = _inside("data", "templates")
    snapshots = _inside("data", "snapshots")
    pinned = _inside("data", "pinned")
    programs = _inside("data", "programs")
    vms = _inside("state", "vms")
    running = _inside("state", "running")
    log = _inside("state", "daemon.log")
    records = _inside("state", "records.sqlite")
    # A daemon leaves this when it ends with none, and the next one removes it.
    no_kernels = _inside("state", "no-kernels")
    start_lock = _inside("state", "start.lock")
    daemon_lock = _inside("state", "daemon.lock")
    # Only the daemon's own user can reach this one.
    api_socket = _inside("_private_sockets", "daemon.sock")

    @classmethod
    def from_environment(cls) -> "Paths":
        if os.environ.get(SYSTEM_VARIABLE):
            return cls.for_system()
        if home := _home():
            return cls.under(home)

        def xdg(variable: str, default: str) -> Path:
            value = os.environ.get(variable, "")
            return (
                Path(value) if os.path.isabs(value) else Path.home() / default
            ) / "space-kernels"

        return cls(
            xdg("XDG_CONFIG_HOME", ".config"),
            xdg("XDG_DATA_HOME", ".local/share"),
            xdg("XDG_STATE_HOME", ".local/state"),
        )

    @classmethod
    def under(cls, home: Path) -> "Paths":
        return cls(home, home / "data", home / "state")

    @classmethod
    def for_system(cls, home: Path | None = None) -> "Paths":
        if home := home or _home():
            return replace(cls.under(home), public_socket=home / "run/daemon.sock")
        stored = Path("/var/lib/space-kernels")
        socket = Path("/run/space-kernels/daemon.sock")
        return cls(Path("/etc/space-kernels"), stored / "data", stored / "state", socket)

    @property
    def system(self) -> bool:
        return self.public_socket is not None

    @property
    def sockets(self) -> Path:
        """Holds a folder for each kernel's sockets."""
        return self.public_socket.parent if self.public_socket else self._private_sockets

    @property
    def _private_sockets(self) -> Path:
        preferred = self.state / "run"
        if len(os.fsencode(preferred)) <= _LONGEST_SOCKET_FOLDER:
            return preferred
        digest = hashlib.sha256(os.fsencode(self.state)).hexdigest()[:16]
        return Path(f"/tmp/space-kernels-{os.getuid()}-{digest}")


def shipped(name: str) -> Path:
    """`guest` or `images`: inside the package when it came from a wheel, and else beside it."""
    package = Path(__file__).parents[1]
    return package / "shipped" / name if (package / "shipped").exists() else package.parent / name


def _home() -> Path | None:
    home = os.environ.get("SPACE_KERNELS_HOME")
    return Path(home).expanduser().absolute() if home else None


def private_folder(path: Path, mode: int = 0o700) -> Path:
    """Create a folder that only this user can list, and refuse one that another user planted."""
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if {path.lstat().st_uid, path.stat().st_uid} != {os.getuid()}:
            raise PermissionError(0, "it belongs to another user")
        path.chmod(mode)
    except OSError as error:
        raise SpaceKernelsError(
            f"Cannot use the folder {path}: {error.strerror}.",
            "Fix its permissions, or set SPACE_KERNELS_HOME to a folder of your own.",
        ) from error
    return path
