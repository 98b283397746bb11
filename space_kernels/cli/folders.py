"""`share` and `kept`."""

import os
import sys
from pathlib import Path, PurePath

import click
from rich import filesize

from space_kernels.base.text import printable
from space_kernels.cli.terminal import json_option, kernel_argument, say, say_json, say_table, warn
from space_kernels.client.daemon import Client
from space_kernels.errors import BadInput, NotFound, SpaceKernelsError
from space_kernels.provisioner import share_request
from space_kernels.workspace.host.kept import Kept, Summary


@click.command()
@kernel_argument
@click.argument("folder")
@click.option("--write", is_flag=True, help="Let it change the folder too.")
def share(kernel: str, folder: str, write: bool) -> None:
    """Let a running kernel read FOLDER, and print its path in the kernel."""
    client = Client()
    say(client.ask(share_request(client, kernel, folder, write=write)))


def _one_line(name: object) -> str:
    """Unlike `printable` alone, it drops nothing, so two names never look the same."""
    return printable(str(name).translate({27: "\\x1b", 10: "\\n", 13: "\\r", 9: "\\t"}))


class _Skipped:
    def __init__(self) -> None:
        self._told: set[PurePath] = set()

    def __call__(self, path: PurePath, reason: str) -> None:
        if path not in self._told:
            self._told.add(path)
            warn(f"Left out {_one_line(path)}: {reason}.")


def _show(found: list[Summary]) -> None:
    rows = [
        (
            each.kind,
            filesize.decimal(each.size) if each.kind in ("file", "folder") else "",
            _one_line(os.path.relpath(each.path))
            + ("" if each.target is None else f" -> {_one_line(each.target)}"),
        )
        for each in found
    ]
    say_table([("KIND", "SIZE", "PATH"), *rows])


def _nothing_at(path: str) -> NotFound:
    return NotFound(f"Kernels keep nothing at {path!r}.", "See `space-kernels kept list FOLDER`.")


@click.group(invoke_without_command=True)
@click.pass_context
def kept(context: click.Context) -> None:
    """The dot entries, links, pipes and sockets that kernels keep out of the host's sight.

    PATH is one of them, as kernels name it, or a folder with all that is kept beneath it.
    """
    if not context.invoked_subcommand:
        context.invoke(list_)


@kept.command("list")
@click.argument("path", default=".")
@json_option
def list_(path: str, as_json: bool) -> None:
    """List what is kept at PATH, by default the current folder."""
    found = Kept(path, _Skipped()).summaries()
    if not (found or os.path.isdir(path)):
        raise _nothing_at(path)
    if as_json:
        say_json([each._asdict() for each in found])
    else:
        _show(found)


@kept.command()
@click.argument("path")
@click.argument("archive", type=click.Path(path_type=Path))
def export(path: str, archive: Path) -> None:
    """Copy what is kept at PATH into ARCHIVE, a new tar file."""
    entries = Kept(path, _Skipped())
    if not entries.summaries():
        raise _nothing_at(path)
    try:
        fd = os.open(archive, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise BadInput(f"{archive} exists already.", "Name a new file.") from None
    try:
        with open(fd, "wb") as output:
            entries.export(output)
    except BaseException:
        archive.unlink()
        raise
    say(f"Wrote {archive}. Kernels made what it holds, so do not run git or the like in it unread.")


@kept.command()
@click.argument("path")
@click.option("--yes", is_flag=True, help="Do not ask first.")
def delete(path: str, yes: bool) -> None:
    """Delete what is kept at PATH. The host's own entries stay."""
    entries = Kept(path, _Skipped())
    if not (found := entries.summaries()):
        raise _nothing_at(path)
    _show(found)
    if not yes and not sys.stdin.isatty():
        raise BadInput("Nothing was deleted, as there is no terminal to ask on.", "Add --yes.")
    if not yes:
        click.confirm("Delete these for good?", abort=True)
    entries.delete()
    if entries.summaries():
        raise SpaceKernelsError(
            "Some of it is still there.", "Stop the folder's kernels, and see the warnings."
        )


COMMANDS = [share, kept]
