"""`egress`, `forward` and `secret`."""

import sys

import click

from space_kernels.base.text import as_utf8
from space_kernels.cli.terminal import kernel_argument, say
from space_kernels.client.daemon import Client
from space_kernels.protocol import calls

_rule = click.argument("rule", nargs=-1, required=True)
_LONGEST_INPUT = 2**16


@click.group()
def egress() -> None:
    """A kernel's live network policy."""


@egress.command()
@kernel_argument
def log(kernel: str) -> None:
    """Print what was allowed and blocked, a line each."""
    for line in Client().ask(calls.EgressLog(kernel)):
        say(line)


@egress.command()
@kernel_argument
@_rule
def allow(kernel: str, rule: tuple[str, ...]) -> None:
    """Let a kernel reach what RULE names, such as example.org or db.example.org:5432."""
    Client().ask(calls.EgressRule(kernel, " ".join(rule), allow=True))


@egress.command()
@kernel_argument
@_rule
def deny(kernel: str, rule: tuple[str, ...]) -> None:
    """Forbid what RULE names, and cut the connections that it covers."""
    Client().ask(calls.EgressRule(kernel, " ".join(rule), allow=False))


@click.command()
@kernel_argument
@click.argument("port", type=click.IntRange(1, 65535))
@click.option("--host-port", type=click.IntRange(0, 65535), default=0, help="Default: a free one.")
def forward(kernel: str, port: int, host_port: int) -> None:
    """Expose a guest's PORT on this host's loopback, and print the address."""
    say(f"127.0.0.1:{Client().ask(calls.Forward(kernel, port, host_port))}")


@click.group()
def secret() -> None:
    """Credentials that kernels use but never hold."""


@secret.command("set")
@click.argument("name")
def set_(name: str) -> None:
    """Store a secret. Its value is read from standard input."""
    if sys.stdin.isatty():
        value = click.prompt(f"Value of {name}", hide_input=True, err=True).encode()
    else:
        value = as_utf8(sys.stdin.buffer.read(_LONGEST_INPUT), f"The value of {name}")
    Client().ask(calls.SecretSet(name, value.hex()))


@secret.command("list")
def list_() -> None:
    """Print the names of the stored secrets."""
    for name in Client().ask(calls.SecretList()):
        say(name)


@secret.command()
@click.argument("name")
def remove(name: str) -> None:
    """Delete a stored secret."""
    Client().ask(calls.SecretRemove(name))


COMMANDS = [egress, forward, secret]
