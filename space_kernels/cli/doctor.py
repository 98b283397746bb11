"""`doctor`: what works on this host, what does not, and the fix. It installs nothing."""

import contextlib
import functools
import importlib.metadata
import os
import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import click

from space_kernels.base import programs
from space_kernels.base.paths import Paths
from space_kernels.cli.terminal import json_option, say, say_json
from space_kernels.client.daemon import Client
from space_kernels.config import kernelspecs
from space_kernels.config.settings import Config, Profile, load_config
from space_kernels.errors import SpaceKernelsError
from space_kernels.images import bootstrap
from space_kernels.images.library import Library
from space_kernels.netns.namespaces import host_obstacle
from space_kernels.pager import userfault
from space_kernels.protocol import calls
from space_kernels.vmm import host
from space_kernels.vmm.choice import check_jail, choose_vmm, find_firecracker


@dataclass(frozen=True)
class Finding:
    check: str
    status: str  # ok, warning or failed
    detail: str
    fix: str = ""


def _examine(check: str, test: Callable[[], str], *, failure: str = "failed") -> Finding:
    try:
        return Finding(check, "ok", test())
    except SpaceKernelsError as error:
        return Finding(check, failure, error.cause, error.fix)
    except (OSError, RuntimeError) as error:
        return Finding(check, failure, f"{type(error).__name__}: {error}")


def _optional(check: str, obstacle: SpaceKernelsError | None, detail: str) -> Finding:
    if obstacle:
        return Finding(check, "warning", obstacle.cause, obstacle.fix)
    return Finding(check, "ok", detail)


def _build_tools() -> str:
    bootstrap.check_host()
    return "Images can be built."


def _profile(profile: Profile, paths: Paths) -> str:
    image = Library(paths.images).get(profile.image)
    host.require_memory(profile.memory, host.available_memory(), profile.name)
    if not paths.system and profile.name not in kernelspecs.installed():
        raise SpaceKernelsError("Its kernelspec is not installed.", "Run: space-kernels setup")
    return f"Kernel space-{profile.name}, image {profile.image} ({image.id})."


def _vmm(config: Config, paths: Paths, client: Client) -> Finding:
    try:
        image = Library(paths.images).get(config.profile("python").image)
        choice = choose_vmm(config, paths, image.folder)
    except SpaceKernelsError as error:
        return Finding("vmm", "failed", error.cause, error.fix)
    name = choice.vmm.fingerprint["VMM"]
    pools = client.ask(calls.Status()).pools if client.is_running() else {}
    if others := {pool.vmm for pool in pools.values()} - {name, ""}:
        fix = f"A new daemon would run {name}. Run `space-kernels daemon stop`, and then setup."
        return Finding("vmm", "warning", min(others), fix)
    return Finding("vmm", "warning" if choice.warning else "ok", name, choice.warning or "")


def _slow_starts() -> SpaceKernelsError | None:
    huge_pages = ""
    with contextlib.suppress(OSError):
        huge_pages = Path("/sys/module/kvm/parameters/nx_huge_pages").read_text()
    return host.slow_starts(host.linux(), Path("/proc/self/mounts").read_text(), huge_pages)


def _jail(config: Config, paths: Paths) -> str:
    if not (program := find_firecracker(config, paths)):
        raise SpaceKernelsError(
            "Firecracker is not installed.", "Run: space-kernels --system setup"
        )
    return f"{check_jail(config, paths, program)}, with cgroup v2."


def _system_daemon(client: Client) -> str:
    if missing := client.ask(calls.Kernelspecs()).keys() - kernelspecs.installed().keys():
        raise SpaceKernelsError(
            f"Its profile {min(missing)!r} has no kernelspec here.", "Run: space-kernels setup"
        )
    return "The system daemon answers, and knows you."


def findings(paths: Paths) -> Iterator[Finding]:
    if not paths.system and not all(spec.get("argv") for spec in kernelspecs.installed().values()):
        cause = "An earlier release wrote them, so VS Code cannot start them."
        yield Finding("kernelspecs", "warning", cause, "Run: space-kernels setup")
    if (client := Client(paths)).shared:  # the rest is about the admin's side
        yield _examine("daemon", functools.partial(_system_daemon, client))
        return
    yield _optional("kvm", host.kvm_obstacle(), "The CPU offers it, and /dev/kvm opens.")
    yield _examine("disks", lambda: str(programs.require("mke2fs")))
    yield _examine("builds", _build_tools, failure="warning")
    yield (network := _optional("network", host_obstacle(), "Kernels can be given a network."))
    stopped = "Not running." if paths.system else "It starts when first needed."
    yield Finding("daemon", "ok", "Running." if client.is_running() else stopped)
    try:
        config = load_config(paths.config_file)
    except SpaceKernelsError as error:
        yield Finding("config", "failed", error.cause, error.fix)
        return
    absent = "" if paths.config_file.exists() else " is absent, so the defaults apply."
    yield Finding("config", "ok", f"{paths.config_file}{absent}")
    yield (vmm := _vmm(config, paths, client))
    if vmm.detail.startswith("Firecracker"):
        yield _optional("resume", userfault.obstacle(), "A kernel's memory is loaded on demand.")
        if slow := _slow_starts():
            yield Finding("cgroups", "warning", slow.cause, slow.fix)
    if paths.system and config.vmm != "qemu":
        yield _examine("jail", functools.partial(_jail, config, paths))
    for name, profile in config.profiles.items():
        if network.status != "ok" and config.needs_network(profile):
            yield Finding(f"profile {name}", "warning", "It needs the network, so it cannot start.")
        else:
            yield _examine(f"profile {name}", functools.partial(_profile, profile, paths))


def _about_this_host() -> str:
    system = "Linux"
    with contextlib.suppress(OSError):
        system = platform.freedesktop_os_release()["PRETTY_NAME"]
    ours, cpu = importlib.metadata.version("space-kernels"), host.cpu().get("model name")
    return (
        f"space-kernels {ours}, Python {platform.python_version()}, {system}, "
        f"Linux {platform.release()}, {os.cpu_count()} x {cpu}."
    )


def _with_trials(paths: Paths) -> Iterator[Finding]:
    from space_kernels.cli.trials import trials  # slow to import, and only needed here

    yield Finding("host", "ok", _about_this_host())
    statuses = {}
    for finding in findings(paths):
        statuses[finding.check] = finding.status
        if finding.check == "config" and finding.status == "failed":  # it quotes the file
            finding = replace(finding, detail="It has a mistake.", fix="Run: space-kernels doctor")
        yield finding
    if statuses.get("vmm", "failed") == "failed":
        fix = "Mend what failed above. For a system daemon, its admin runs this with --system."
        yield Finding("trials", "failed", "No kernel was started.", fix)
        return
    config, has_network = load_config(paths.config_file), statuses["network"] == "ok"
    with contextlib.closing(trials(paths, config, has_network=has_network)) as every:
        yield from (_examine(f"try {name}", trial) for name, trial in every)


@click.command()
@json_option
@click.option("--full", is_flag=True, help="Also try each feature once, in kernels of its own.")
def doctor(as_json: bool, full: bool) -> None:
    """Say what works on this host, what does not, and the fix. Exits with 1 on a failure."""
    found, home = [], os.path.join(Path.home(), "")
    for finding in (_with_trials if full else findings)(Paths.from_environment()):
        if full and home != "/":  # the report is for pasting
            finding = replace(finding, detail=finding.detail.replace(home, "~/"))
        found.append(finding)
        if not as_json:
            say(f"{finding.status:7}  {finding.check:18}  {finding.detail}")
            if finding.fix:
                say(f"{'':29}{finding.fix}")
    if as_json:
        say_json(found)
    if any(finding.status == "failed" for finding in found):
        raise SystemExit(1)
