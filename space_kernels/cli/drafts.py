"""Commands for a kernel with workspace = "draft". It may have ended."""

import click

from space_kernels.cli.terminal import json_option, kernel_argument, say, say_json, say_table, warn
from space_kernels.client.daemon import Client
from space_kernels.protocol import calls


@click.command()
@kernel_argument
@json_option
def changes(kernel: str, as_json: bool) -> None:
    """List how a kernel's draft differs from your folder, with a diff for text."""
    found = Client().ask(calls.Changes(kernel))
    if as_json:
        say_json(found)
        return
    say_table([(e.kind, e.path, "(the host has changed it since)" * e.conflict) for e in found])
    for each in found:
        if each.diff:
            say("\n" + each.diff, nl=False)


@click.command()
@kernel_argument
@click.argument("paths", nargs=-1)
def apply(kernel: str, paths: tuple[str, ...]) -> None:
    """Write a kernel's draft to your folder, or just these PATHS, as `changes` names them."""
    applied = Client().ask(calls.Apply(kernel, [*paths]))
    say_table([("Applied:", path) for path in applied.paths])
    if warning := applied.warning():
        warn(warning)
    if refusal := applied.refusal():
        raise refusal


COMMANDS = [changes, apply]
