"""Commands that act on running kernels. KERNEL is an id, or the start of one."""

import click
import msgspec

from space_kernels.cli.terminal import json_option, say, say_json, say_table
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
@click.argument("kernel")
def stop(kernel: str) -> None:
    """End a kernel. Only its named snapshots remain."""
    Client().ask(calls.Stop(kernel))


@click.command()
@click.argument("kernel")
def connect(kernel: str) -> None:
    """Print the path of a connection file, for `jupyter console --existing`."""
    say(Client().ask(calls.Connect(kernel)))


COMMANDS = [ps, stop, connect]
