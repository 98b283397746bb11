"""Ubuntu's AppArmor gives no capabilities in a user namespace that an unlisted program has made.

An admin can list one: a copy of unshare that root owns, and that only one group may run.
"""

import contextlib
import os
import subprocess
from pathlib import Path

from space_kernels.base import libc

UNSHARE = Path("/usr/local/libexec/space-kernels/unshare")
PROFILE = f"""abi <abi/4.0>,

profile space-kernels-unshare {UNSHARE} flags=(unconfined) {{
  userns,
}}
"""
SETTING = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")


def restricts_namespaces() -> bool:
    with contextlib.suppress(OSError):
        return SETTING.read_text().strip() == "1"
    return False


def has_helper() -> bool:
    return os.access(UNSHARE, os.X_OK)


def enter_user_namespace() -> None:
    """The listed program makes it. Its owner can then enter, with every capability."""
    command: list[str | Path] = [UNSHARE, "--map-current-user", "sh", "-c", "echo; read end"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as maker:
        assert maker.stdout
        if not maker.stdout.readline():
            raise OSError(0, f"{UNSHARE} made no namespace")
        with open(f"/proc/{maker.pid}/ns/user", "rb") as namespace:
            libc.call("setns", namespace.fileno(), 0)
