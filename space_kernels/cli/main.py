"""The entry point."""

import logging
import os
from typing import Any

import click

from space_kernels.base.paths import SYSTEM_VARIABLE
from space_kernels.cli import (
    admin,
    commands,
    daemon,
    doctor,
    drafts,
    folders,
    images,
    kernels,
    network,
    run,
    setup,
    snapshots,
)
from space_kernels.cli.terminal import say, warn
from space_kernels.client.daemon import log
from space_kernels.errors import SpaceKernelsError


def _show_instead(record: logging.LogRecord) -> bool:
    warn(record.getMessage())
    return False


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SpaceKernelsError as error:
            say(f"Error: {error}", err=True)
        except BrokenPipeError:
            raise
        except OSError as error:
            say(f"Error: {error}. Check the path, its permissions and the free space.", err=True)
        raise SystemExit(1)


@click.group(
    cls=_Commands,
    commands=[
        setup.setup,
        admin.admin,
        doctor.doctor,
        run.run,
        daemon.daemon,
        images.image,
        *kernels.COMMANDS,
        *commands.COMMANDS,
        *folders.COMMANDS,
        *snapshots.COMMANDS,
        *drafts.COMMANDS,
        *network.COMMANDS,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="space-kernels")
@click.option("--system", is_flag=True, help="Manage the daemon that serves all users, as root.")
def main(system: bool) -> None:
    """Jupyter kernels that each run in their own microVM.

    KERNEL is an id or the start of one, a kernel's name, or the path of its notebook.
    """
    log.addFilter(_show_instead)  # a filter, as a handler would get all that its children log too
    click.get_current_context().call_on_close(lambda: log.removeFilter(_show_instead))
    if system:
        os.environ[SYSTEM_VARIABLE] = "1"
