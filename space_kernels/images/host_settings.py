"""Reads the host's apt and pip settings, so that builds use the same mirrors and proxies."""

import ast
import os
import ssl
import subprocess
import sys
from pathlib import Path

from space_kernels.base import programs

SUITE = "trixie"
PYTHON = "3.13"  # the suite's own
_SUITE_OF_LABEL = {"Debian": SUITE, "Debian-Security": f"{SUITE}-security"}
_PIP_OPTIONS = ("index-url", "extra-index-url", "find-links", "trusted-host", "proxy", "timeout")


def _output(*command: str) -> str:
    if not programs.find(command[0]):
        return ""
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout


def debian_sources(index_targets: str) -> list[str]:
    """Source lines for the guest's suite. With none, mmdebstrap uses Debian's own mirrors."""
    mirrors: dict[str, str] = {}
    for line in index_targets.splitlines():
        label, _, address = line.partition("|")
        if label in _SUITE_OF_LABEL and address.startswith(("http://", "https://")):
            mirrors.setdefault(label, address)
    if mirrors.keys() != _SUITE_OF_LABEL.keys():
        return []  # never build without security updates
    return [f"deb {mirrors[label]} {suite} main" for label, suite in _SUITE_OF_LABEL.items()]


def apt_sources() -> list[str]:
    return debian_sources(_output("apt-get", "indextargets", "--format", "$(LABEL)|$(REPO_URI)"))


def apt_environment() -> dict[str, str]:
    proxies = {
        f"{scheme}_proxy": _output(
            "apt-config", "dump", "--format", "%v", f"Acquire::{scheme}::Proxy"
        )
        for scheme in ("http", "https")
    }
    return {name: value for name, value in proxies.items() if "://" in value}


def pip_options(config_list: str) -> dict[str, str]:
    """The values in force in the output of `pip config list`."""
    pairs = dict(line.split("=", 1) for line in config_list.splitlines() if "=" in line)
    return {
        name.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "install.", ":env:.")
        for name, value in pairs.items()
        if name.startswith(section)
    }


def pip_variables(options: dict[str, str]) -> dict[str, str]:
    """The options as variables for a pip that cannot see the host's folders."""
    variables = {}
    for name in _PIP_OPTIONS:
        words = [w for w in options.get(name, "").split() if not w.startswith(("file:", "/", "~"))]
        if words:
            variables["PIP_" + name.upper().replace("-", "_")] = " ".join(words)
    return variables


def host_pip_options() -> dict[str, str]:
    return pip_options(_output(sys.executable, "-P", "-m", "pip", "config", "list"))


def pip_settings() -> tuple[dict[str, str], Path | None]:
    """Variables for the build's pip, and the CA bundle that the host's pip trusts."""
    options = host_pip_options()
    bundle = (
        options.get("cert")
        or os.environ.get("REQUESTS_CA_BUNDLE")
        or ssl.get_default_verify_paths().cafile
    )
    return pip_variables(options), Path(bundle).expanduser() if bundle else None
