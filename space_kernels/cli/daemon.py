"""`daemon run`, `status`, `drain` and `stop`."""

import click

from space_kernels.base.paths import Paths
from space_kernels.cli.terminal import json_option, say, say_json
from space_kernels.client.daemon import Client
from space_kernels.protocol import calls


@click.group()
def daemon() -> None:
    """The process that owns the VMs. It starts by itself when needed."""


@daemon.command()
def run() -> None:
    """Run the daemon in the foreground."""
    from space_kernels.daemon.main import run_daemon  # slow to import, and only needed here

    run_daemon(Paths.from_environment())


@daemon.command()
@json_option
def status(as_json: bool) -> None:
    """Show the daemon's pid and pools. Exits with 3 when it is not running."""
    client = Client()
    found = client.ask(calls.Status()) if client.is_running() else None
    pools = {
        name: {"size": pool.size, "ready": len(pool.pids)}
        for name, pool in (found.pools if found else {}).items()
    }
    if as_json:
        pid, kernels = (found.pid, found.kernels) if found else (None, 0)
        say_json({"pid": pid, "kernels": kernels, "pools": pools})
    elif found:
        say(f"The daemon runs as pid {found.pid}, with {found.kernels} kernel(s).")
        for name, pool in pools.items():
            say(f"Pool {name}: {pool['ready']} of {pool['size']} ready.")
    else:
        say("The daemon is not running.")
    if not found:
        raise SystemExit(3)


@daemon.command()
def drain() -> None:
    """Suspend every kernel, and keep the daemon running."""
    Client().ask(calls.Drain())


@daemon.command()
def stop() -> None:
    """Suspend the kernels, and stop the daemon."""
    Client().stop_daemon()
