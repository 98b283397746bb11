"""Commands that list, restart and end kernels."""

import os
import time
from collections.abc import Sequence

import click

from space_kernels.base.units import format_size
from space_kernels.cli.terminal import (
    json_option,
    kernel_argument,
    kernel_name,
    say,
    say_json,
    say_table,
)
from space_kernels.client.daemon import Client
from space_kernels.errors import SpaceKernelsError
from space_kernels.protocol import calls
from space_kernels.provisioner import launch_request

_SHORT_ID = 8


def _age(seconds: float) -> str:
    units = {"d": 86400, "h": 3600, "m": 60}
    fitting = (f"{seconds // size:.0f}{unit}" for unit, size in units.items() if seconds >= size)
    return next(fitting, f"{max(seconds, 0):.0f}s")


def _row(kernel: calls.Description, ids: Sequence[str], now: float) -> dict[str, object]:
    starts = (kernel.id[:length] for length in range(_SHORT_ID, len(kernel.id)))
    unique = (start for start in starts if sum(id.startswith(start) for id in ids) == 1)
    notebook = kernel.notebook or ""
    is_below = notebook.startswith(os.path.join(os.getcwd(), ""))
    return {
        "ID": next(unique, kernel.id),
        "NAME": kernel.labels.get(calls.NAME),
        "NOTEBOOK": os.path.relpath(notebook) if is_below else notebook,
        "PROFILE": kernel.profile,
        "STATE": kernel.state + " (busy)" * kernel.busy,
        "AGE": _age(now - kernel.created),
        "MEMORY": kernel.memory and format_size(kernel.memory),
        "VMM": kernel.vmm + " (emulated)" * kernel.emulated,
        "USER": kernel.user,
        "HOST": kernel.host,
    }


@click.command()
@json_option
def ps(as_json: bool) -> None:
    """List the kernels."""
    kernels = Client().ask(calls.List())
    if as_json:
        say_json(kernels)
        return
    rows = [_row(each, [k.id for k in kernels], time.time()) for each in kernels]
    columns = ["ID", "NAME", "NOTEBOOK", "PROFILE", "STATE", "AGE", "MEMORY", "VMM"]
    columns += [name for name in ("USER", "HOST") if any(row[name] for row in rows)]
    say_table([columns, *([row[name] or "-" for name in columns] for row in rows)])


@click.command()
@kernel_argument
def restart(kernel: str) -> None:
    """Give a kernel a new process, also after a crash. Its disk and its clients stay."""
    client = Client()
    client.ask(calls.Restart(kernel, launch_request(client, None, os.environ), as_before=True))


@click.command()
@click.argument("kernels", nargs=-1, type=kernel_name)
@click.option("--all", "every", is_flag=True, help="End all that `ps` lists.")
def stop(kernels: Sequence[str], every: bool) -> None:
    """End kernels. Only their named snapshots remain."""
    if every == bool(kernels):
        raise click.UsageError("Name the kernels to end, or else give --all.")
    client, failures = Client(), []
    for kernel in kernels or [each.id for each in client.ask(calls.List())]:
        try:
            client.ask(calls.Stop(kernel))
        except SpaceKernelsError as error:
            failures.append(error)
    for failure in failures:
        say(f"Error: {failure}", err=True)
    if failures:
        raise SystemExit(1)


@click.command()
@kernel_argument
def connect(kernel: str) -> None:
    """Print the path of a connection file, for `jupyter console --existing`."""
    say(Client().ask(calls.Connect(kernel)))


def _action(call: type[calls.KernelCall[None]], help: str) -> click.Command:
    @click.command(calls.name_of(call), help=help)
    @kernel_argument
    def action(kernel: str) -> None:
        Client().ask(call(kernel))

    return action


_ACTIONS: dict[type[calls.KernelCall[None]], str] = {
    calls.Pause: "Freeze a kernel's VM. It keeps its RAM.",
    calls.Suspend: "Store a kernel, and free its process and RAM.",
    calls.Resume: "Wake a paused or suspended kernel. Its next cell does so too.",
}
COMMANDS = [ps, connect, restart, stop, *(_action(call, help) for call, help in _ACTIONS.items())]
