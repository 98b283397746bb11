"""`admin`: all that a user's own daemon needs of root, in one step that can be undone.

Root runs only the shell commands that were shown, and none of the user's Python.
"""

import grp
import os
import pwd
import shlex
import subprocess
from pathlib import Path
from typing import NamedTuple

import click

from space_kernels.base import programs
from space_kernels.cli.terminal import say
from space_kernels.errors import SpaceKernelsError
from space_kernels.netns import apparmor

GROUP = "space-kernels"
JOURNAL = Path("/var/lib/space-kernels-admin.undo")  # a command for each change, oldest first
_PROFILE = "/etc/apparmor.d/space-kernels-unshare"
_RULE = "/etc/udev/rules.d/90-space-kernels.rules"
_FAULTS = "/dev/userfaultfd"


class Host(NamedTuple):
    user: str
    groups: frozenset[str]  # the user's, from their next login on
    has_group: bool
    kvm_group: str | None  # the group that may open /dev/kvm, if not everyone may
    lacks_profile: bool
    lacks_faults: bool


class Change(NamedTuple):
    why: str
    do: str
    undo: str


def _joining(user: str, group: str, why: str) -> Change:
    names = shlex.join([user, group])
    return Change(why, f"gpasswd --add {names}", f"gpasswd --delete {names}")


def _writing(path: str, text: str) -> str:
    return f"cat > {path} <<'END'\n{text}END"


def plan(host: Host) -> list[Change]:
    changes = []
    if host.kvm_group and host.kvm_group not in host.groups:
        changes.append(_joining(host.user, host.kvm_group, "Let you run VMs on KVM."))
    is_needed = host.has_group or host.lacks_profile or host.lacks_faults
    if is_needed and not host.has_group:
        why = "Make a group for those who run kernels."
        changes.append(Change(why, f"groupadd --system {GROUP}", f"groupdel {GROUP}"))
    if is_needed and GROUP not in host.groups:
        changes.append(_joining(host.user, GROUP, "Add you to the group of those who run kernels."))
    if host.lacks_profile:
        helper = apparmor.UNSHARE
        changes += [
            Change(
                "Give that group its own copy of unshare.",
                f"install -D -o root -g {GROUP} -m 750 /usr/bin/unshare {helper}",
                f"rm -r {helper.parent}",
            ),
            Change(
                "Let that copy alone make user namespaces, which hold each kernel's network.",
                f"{_writing(_PROFILE, apparmor.PROFILE)}\napparmor_parser --replace {_PROFILE}",
                f"apparmor_parser --remove {_PROFILE}; rm {_PROFILE}",
            ),
        ]
    if host.lacks_faults:
        rule = f'KERNEL=="userfaultfd", GROUP="{GROUP}", MODE="0660"\n'
        changes.append(
            Change(
                "Let that group handle page faults, so that a kernel wakes before all of its "
                "memory is read.",
                f"mkdir -p {os.path.dirname(_RULE)}\n{_writing(_RULE, rule)}\n"
                f"chgrp {GROUP} {_FAULTS}\nchmod 660 {_FAULTS}",
                f"rm {_RULE}; chgrp root {_FAULTS}; chmod 600 {_FAULTS}",
            )
        )
    return changes


def script_of(changes: list[Change]) -> str:
    """Each change's undoing is noted first, so that one which fails halfway is undone too."""
    steps = (f"# {c.why}\necho {shlex.quote(c.undo)} >> {JOURNAL}\n{c.do}\n" for c in changes)
    return "\n".join(("set -e; umask 022\n", *steps))


def _group_of(device: str) -> str | None:
    """None if it is missing, or open to all."""
    try:
        status = os.stat(device)
    except FileNotFoundError:
        return None
    return None if status.st_mode & 0o006 == 0o006 else grp.getgrgid(status.st_gid).gr_name


def _this_host(user: str) -> Host:
    try:
        numbers = os.getgrouplist(user, pwd.getpwnam(user).pw_gid)
    except KeyError:
        raise SpaceKernelsError(f"There is no user {user!r}.", "Correct --user.") from None
    groups, kvm = {each.gr_gid: each.gr_name for each in grp.getgrall()}, _group_of("/dev/kvm")
    return Host(
        user,
        frozenset(groups[each] for each in numbers if each in groups),
        GROUP in groups.values(),
        None if kvm == "root" else kvm,
        apparmor.restricts_namespaces() and not os.path.exists(_PROFILE),
        _group_of(_FAULTS) == "root",
    )


def _run_as_root(script: str, *, yes: bool) -> None:
    say(f"Root will run this:\n\n{script}")
    if not yes:
        click.confirm("Go ahead?", abort=True)
    sudo = [str(programs.require("sudo"))] if os.geteuid() else []
    env = os.environ | {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
    if subprocess.run([*sudo, "/bin/sh", "-c", script], env=env, check=False).returncode:
        raise SpaceKernelsError(
            "That failed, as shown above.", "To take back what was done: space-kernels admin --undo"
        )


@click.command()
@click.option("--user", help="Who will run kernels. The default is you.")
@click.option("--undo", is_flag=True, help="Take back all that this command has changed.")
@click.option("--yes", is_flag=True, help="Do not ask first.")
def admin(user: str | None, undo: bool, yes: bool) -> None:
    """Give a user KVM, a network for kernels and fast resumes. It shows the changes, and asks."""
    if undo and JOURNAL.exists():
        commands = [*reversed(JOURNAL.read_text().splitlines()), f"rm {JOURNAL}"]
        _run_as_root("\n".join(commands) + "\n", yes=yes)
        return
    user = (
        user or (not os.geteuid() and os.environ.get("SUDO_USER")) or pwd.getpwuid(os.geteuid())[0]
    )
    if undo or user == "root" or not (changes := plan(_this_host(user))):
        say(f"There is nothing to {'undo' if undo else f'change for {user}'}.")
        return
    _run_as_root(script_of(changes), yes=yes)
    say("Done. Log in again, so that the groups hold, and then run: space-kernels setup")
