"""What the commands print. All text is shown as text, never as markup or escape codes."""

import contextlib
import json
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import click
import msgspec
from rich.console import Console
from rich.text import Text

from space_kernels.base.programs import Progress
from space_kernels.base.text import printable

_QUIET_SECONDS = 10


def kernel_name(text: str) -> str:
    """A notebook that is found from here goes by its whole path, as its server knows it."""
    folder, name = os.path.split(text)
    is_notebook = text.endswith(".ipynb") and os.path.exists(text)
    return os.path.join(os.path.realpath(folder), name) if is_notebook else text


kernel_argument = click.argument("kernel", type=kernel_name)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def say(text: str, *, err: bool = False, nl: bool = True) -> None:
    click.echo(printable(text), err=err, nl=nl)


def warn(text: str) -> None:
    say(f"Warning: {text}", err=True)


def say_json(value: Any) -> None:
    click.echo(json.dumps(msgspec.to_builtins(value), indent=2))


def say_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[printable(str(cell)).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


@contextlib.contextmanager
def step(title: str) -> Iterator[Progress]:
    """A long step: a live line on a terminal, and a line now and then in a log."""
    console = Console(stderr=True)
    started = shown = time.monotonic()
    say(f"{title} ...", err=True)
    with console.status("") as status:

        def progress(line: str) -> None:
            nonlocal shown
            if console.is_terminal:
                status.update(Text(printable(line), no_wrap=True, overflow="ellipsis"))
            elif line and time.monotonic() - shown > _QUIET_SECONDS:
                shown = time.monotonic()
                say(f"  {line[:120]}", err=True)

        yield progress
    say(f"  done in {time.monotonic() - started:.0f} s", err=True)
