"""Commands that work inside a kernel's VM."""

import asyncio
import contextlib
import os
import posixpath
import signal
import sys
import termios
import tty
from collections.abc import Iterator
from typing import Any

import click

from space_kernels.base.text import printable
from space_kernels.cli.terminal import kernel_argument, kernel_name
from space_kernels.client.daemon import Client
from space_kernels.errors import BadInput
from space_kernels.protocol import calls
from space_kernels.sdk.commands import Process, Stream
from space_kernels.sdk.files import AsyncFiles
from space_kernels.sdk.remote import Remote

_TIMED_OUT = 124  # as for timeout(1)


def _remote(kernel: str) -> Remote:
    return Remote(client := Client(), client.ask(calls.Describe(kernel)).id)


def _show(pieces: list[tuple[Stream, bytes]], *, raw: bool) -> None:
    """Only a shell's own terminal is given a guest's escape codes. A pipe gets the very bytes."""
    for stream, data in pieces:
        file = getattr(sys, stream)
        if file.isatty() and not raw:
            data = printable(data.decode(errors="replace")).encode()
        file.buffer.write(data)
        file.buffer.flush()


async def _read_input() -> bytes:
    loop, is_ready = asyncio.get_running_loop(), asyncio.Event()
    with contextlib.suppress(PermissionError):  # a plain file cannot be waited for, nor need be
        loop.add_reader(0, is_ready.set)
        try:
            await is_ready.wait()
        finally:
            loop.remove_reader(0)
    return os.read(0, 2**18)


async def _feed(process: Process) -> None:
    while data := await _read_input():
        await process.write(data)
    await process.write(b"", ends=True)


async def _follow(process: Process, *, has_input: bool, raw: bool) -> int:
    feeding = None
    try:
        _show(await process.begin(b"", ends=not has_input, wait=not has_input), raw=raw)
        feeding = asyncio.ensure_future(_feed(process)) if has_input else None
        while process.exit_code is None:
            _show(await process.read(), raw=raw)
    finally:
        if feeding and not feeding.cancel():
            feeding.exception()
        await process.abandon()
    code = process.exit_code
    return _TIMED_OUT if process.timed_out else code if code >= 0 else 128 - code


def _variables(pairs: tuple[str, ...]) -> dict[str, str]:
    if wrong := [each for each in pairs if "=" not in each]:
        raise BadInput(f"{wrong[0]!r} sets no variable.", "Write NAME=VALUE.")
    return dict(each.split("=", 1) for each in pairs)


@click.command("exec")
@kernel_argument
@click.argument("command", nargs=-1, required=True)
@click.option("--cwd", help="The folder to run in. The default is the kernel's first.")
@click.option("--env", multiple=True, metavar="NAME=VALUE", help="Set a variable.")
@click.option("--user", help="Run as this user of the image.")
@click.option("--timeout", type=click.FloatRange(0), help="End it after so many seconds.")
def exec_(kernel: str, command: tuple[str, ...], env: tuple[str, ...], **options: Any) -> None:
    """Run a command in a kernel's VM, and exit with its status. Put -- before the command."""
    process = Process(_remote(kernel), command, env=_variables(env), **options)
    has_input = bool(sys.stdin) and not sys.stdin.isatty()
    raise SystemExit(asyncio.run(_follow(process, has_input=has_input, raw=False)))


@contextlib.contextmanager
def _raw_terminal() -> Iterator[None]:
    before = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSADRAIN)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)


def _size() -> tuple[int, int]:
    columns, rows = os.get_terminal_size(0)
    return rows, columns


@click.command()
@kernel_argument
def shell(kernel: str) -> None:
    """Open a shell in a kernel's VM. As with ssh, its programs control your terminal."""
    if not os.isatty(0):
        raise BadInput("This is no terminal.", f"Use: space-kernels exec {kernel} -- bash")
    env = {"TERM": os.environ.get("TERM", "xterm")}
    process = Process(_remote(kernel), None, env=env, size=_size())

    async def run() -> int:
        resizing: list[asyncio.Future[None]] = []
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task

        def resize() -> None:
            resizing[:] = [asyncio.ensure_future(process.resize(*_size()))]

        loop.add_signal_handler(signal.SIGWINCH, resize)
        for number in (signal.SIGHUP, signal.SIGTERM):
            loop.add_signal_handler(number, task.cancel)
        return await _follow(process, has_input=True, raw=True)

    with _raw_terminal(), contextlib.suppress(asyncio.CancelledError):
        raise SystemExit(asyncio.run(run()))
    raise SystemExit(1)


def _place(text: str) -> tuple[str | None, str]:
    """A name with a colon is the host's if it starts with / or ./."""
    kernel, colon, path = text.partition(":")
    is_hosts = not colon or (text.startswith(("/", "./", "../")) and not kernel.endswith(".ipynb"))
    return (None, text) if is_hosts else (kernel_name(kernel), path or ".")


@click.command()
@click.argument("source")
@click.argument("target")
def cp(source: str, target: str) -> None:
    """Copy a file or a folder into a kernel or out of it. Write that side as KERNEL:PATH."""
    (giver, source), (taker, target) = _place(source), _place(target)
    if not (kernel := giver or taker) or (giver and taker):
        raise BadInput("Exactly one side must be a kernel's.", "Write it as KERNEL:PATH.")
    remote, name = _remote(kernel), posixpath.basename(posixpath.normpath(source))
    files, name = AsyncFiles(lambda: remote), "" if name in (".", "..", "~") else name

    async def upload() -> None:
        is_into = target.endswith("/")
        with contextlib.suppress(FileNotFoundError):
            is_into = (await files.stat(target)).is_dir
        await files.upload(source, posixpath.join(target, name) if is_into else target)

    if taker:
        asyncio.run(upload())
    else:
        is_into = target.endswith("/") or os.path.isdir(target)
        asyncio.run(files.download(source, os.path.join(target, name) if is_into else target))


@click.command()
@click.option("--profile", default="python", help="The profile of its kernels.")
@click.option(
    "--workspace",
    type=click.Choice(["draft", "rw", "ro", "none"]),
    help="What they may do with the current folder. The default is a draft.",
)
@click.option("--allow-notebooks", is_flag=True, help="Let it fork your notebooks' kernels.")
def mcp(profile: str, workspace: Any, allow_notebooks: bool) -> None:
    """Serve sandboxed kernels to an agent, by the Model Context Protocol on stdio."""
    try:
        from space_kernels.mcp.server import serve
    except ModuleNotFoundError as error:
        raise BadInput(f"{error}.", "Run: pip install 'space-kernels[mcp]'") from None
    serve(profile, workspace, allow_notebooks)


COMMANDS = [exec_, shell, cp, mcp]
