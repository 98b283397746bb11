"""Commands that act on running kernels. KERNEL is an id, or the start of one."""

import click
import msgspec

from space_kernels.cli.terminal import json_option, kernel_argument, say, say_json, say_table
from space_kernels.client.daemon import Client
from space_kernels.protocol import calls


@click.command()
@json_option
def ps(as_json: bool) -> None:
    """List the kernels."""
    kernels = msgspec.to_builtins(Client().ask(calls.List()))
    if as_json:
        say_json(kernels)
        return
    columns = ["id", "profile", "state", "vmm", "pid"]
    columns += [name for name in ("user", "host") if any(k.get(name) for k in kernels)]
    for k in kernels:
        k["vmm"] += " (emulated)" * k["emulated"]
    rows = [[k.get(name) or "" for name in columns] for k in kernels]
    say_table([[name.upper() for name in columns], *rows])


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


_ACTIONS = {
    calls.Stop: "End a kernel. Only its named snapshots remain.",
    calls.Pause: "Freeze a kernel's VM. It keeps its RAM.",
    calls.Suspend: "Store a kernel, and free its process and RAM.",
    calls.Resume: "Wake a paused or suspended kernel. Its next cell does so too.",
}
COMMANDS = [ps, connect, *(_action(call, help) for call, help in _ACTIONS.items())]
