"""Commands that act on running kernels. KERNEL is an id, or the start of one."""

import click

from space_kernels.cli.terminal import json_option, say, say_json, say_table
from space_kernels.client import Client


@click.command()
@json_option
def ps(as_json: bool) -> None:
    """List the kernels."""
    client = Client()
    kernels = client.call("list")
    if as_json:
        say_json(kernels)
        return
    rows = [
        (
            k["id"],
            k["profile"],
            k["state"],
            k["vmm"] + " (emulated)" * k["emulated"],
            k["pid"] or "",
            *([k["user"] or ""] if client.paths.system else []),
        )
        for k in kernels
    ]
    say_table([("ID", "PROFILE", "STATE", "VMM", "PID", *["USER"] * client.paths.system), *rows])


@click.command()
@click.argument("kernel")
def stop(kernel: str) -> None:
    """End a kernel. Only its named snapshots remain."""
    Client().call("stop", kernel=kernel)


@click.command()
@click.argument("kernel")
def connect(kernel: str) -> None:
    """Print the path of a connection file, for `jupyter console --existing`."""
    say(Client().call("connect", kernel=kernel))


COMMANDS = [ps, stop, connect]
