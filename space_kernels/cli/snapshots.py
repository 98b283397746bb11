"""Commands that store and rewind kernels. SNAPSHOT is an id, or a name."""

import base64
import os
from datetime import datetime
from pathlib import Path

import click

from space_kernels.base.units import format_size
from space_kernels.cli.terminal import (
    json_option,
    kernel_argument,
    kernel_name,
    say,
    say_json,
    say_table,
    warn,
)
from space_kernels.client.daemon import Client
from space_kernels.errors import SpaceKernelsError
from space_kernels.protocol import calls

_interrupt_option = click.option(
    "--interrupt", is_flag=True, help="Stop a cell that was running in the snapshot."
)


@click.command()
@kernel_argument
@click.option("--name", help="A named snapshot is not thinned, and outlives the kernel.")
def checkpoint(kernel: str, name: str | None) -> None:
    """Take a snapshot now, and print its id."""
    say(Client().ask(calls.Checkpoint(kernel, name)).id)


@click.command()
@click.argument("kernel", type=kernel_name, required=False)
@json_option
def snapshots(kernel: str | None, as_json: bool) -> None:
    """List the snapshots, oldest first."""
    found = Client().ask(calls.Snapshots(kernel))
    if as_json:
        say_json(found)
        return
    rows = []
    for each in found:
        taken = f"{datetime.fromtimestamp(each.created):%F %T}"
        rows.append((each.id, each.kernel, taken, format_size(each.stored), each.name or ""))
    say_table([("ID", "KERNEL", "TAKEN", "ADDED", "NAME"), *rows])


@click.command()
@kernel_argument
@click.argument("snapshot")
@click.option("--files", is_flag=True, help="Also put back the files that it has changed since.")
@_interrupt_option
def rollback(kernel: str, snapshot: str, files: bool, interrupt: bool) -> None:
    """Return a kernel to one of its snapshots. The present is saved first."""
    if files:
        _report("Undone", done := Client().ask(calls.Rewind(kernel, snapshot, interrupt)))
        say(f"To undo this, roll back to {done.before} with --files.", err=True)
    else:
        before = Client().ask(calls.Rollback(kernel, snapshot, interrupt))
        say(f"To undo this, roll back to {before}.", err=True)


def _report(verb: str, done: calls.Rewound) -> None:
    rows = [(f"{verb}:", cell.line) for cell in done.cells]
    say_table([*rows, *(("Put back:", path) for path in done.files)])
    for text in done.warnings:
        warn(text)


@click.command()
@kernel_argument
def undo(kernel: str) -> None:
    """Take back the last cell: variables, processes, the kernel's disk, and your files."""
    _report("Undone", Client().ask(calls.Undo(kernel)))


@click.command()
@kernel_argument
def redo(kernel: str) -> None:
    """Take back the last undo, if no cell has run since."""
    _report("Redone", Client().ask(calls.Redo(kernel)))


@click.command()
@click.argument("snapshots", nargs=-1, required=True)
def forget(snapshots: tuple[str, ...]) -> None:
    """Delete snapshots."""
    for snapshot in snapshots:
        Client().ask(calls.Forget(snapshot))


@click.command()
@kernel_argument
@click.option("--snapshot", help="Fork this snapshot, even of a kernel that has ended.")
@click.option("--count", type=click.IntRange(1, 64), default=1, help="How many forks to make.")
@_interrupt_option
def fork(kernel: str, snapshot: str | None, count: int, interrupt: bool) -> None:
    """Make an independent kernel from another, and print its id. It runs until `stop`."""
    say("\n".join(Client().ask(calls.Fork(kernel, snapshot, count, interrupt))))


@click.command("export-disk")
@click.argument("snapshot")
@click.argument("file", type=click.Path(path_type=Path))
def export_disk(snapshot: str, file: Path) -> None:
    """Write a snapshot's disk to a new FILE, as an unencrypted ext4 image."""
    try:
        disk = open(file, "xb", opener=lambda path, flags: os.open(path, flags, 0o600))  # noqa: SIM115
    except OSError as error:
        raise SpaceKernelsError(
            f"Cannot create {file}: {error.strerror}.", "Name a new file."
        ) from error

    def write(piece: tuple[int, str]) -> None:
        disk.seek(piece[0])
        disk.write(base64.b64decode(piece[1]))

    try:
        with disk:
            disk.truncate(Client().ask(calls.ExportDisk(snapshot), write))
    except BaseException:
        file.unlink()
        raise


@click.group()
def key() -> None:
    """The key that protects snapshots."""


@key.command()
@click.option("--to", metavar="KEY", help="Move to another key: file:, command: or vault:.")
def rotate(to: str | None) -> None:
    """Wrap the data key under a new key. No snapshot is rewritten."""
    Client().ask(calls.RotateKey(to))
    if to:
        say(f'Now set key = "{to}" under [snapshots] in config.toml.')


COMMANDS = [checkpoint, snapshots, rollback, undo, redo, forget, fork, export_disk, key]
