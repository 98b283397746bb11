"""Reads, executes and saves a notebook for the `run` command."""

import asyncio
import json
import logging
import signal
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError

from space_kernels.base.output_file import OutputFile
from space_kernels.cli.terminal import say
from space_kernels.client.daemon import Client
from space_kernels.config.settings import load_config
from space_kernels.errors import NotFound, SpaceKernelsError
from space_kernels.sdk.managers import KernelManager
from space_kernels.sdk.results import output_text


def read_notebook(path: Path) -> Any:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SpaceKernelsError(
            f"Cannot read {path}: {error.strerror}.", "Give the path of an .ipynb file."
        ) from error
    try:
        # json.loads takes a byte order mark and UTF-16 in its stride; nbformat does not.
        notebook = nbformat.convert(nbformat.reader.reads(json.dumps(json.loads(data))), 4)
        nbformat.validate(notebook, relax_add_props=True)
    except Exception as error:  # nbformat raises whatever a malformed part happens to cause
        reason = str(getattr(error, "message", error)).partition("\n")[0][:200]
        raise SpaceKernelsError(
            f"{path} is not a valid notebook: {reason}.",
            "Repair it, or save it again from Jupyter.",
        ) from error
    return notebook


class _PrintingClient(NotebookClient):
    stopped_by: int | None = None  # a signal

    async def async_start_new_kernel(self, **options: Any) -> None:
        # nbclient has just set its own handlers, which make a signal look like the kernel's death.
        for number in (signal.SIGINT, signal.SIGTERM):
            loop = asyncio.get_running_loop()
            loop.add_signal_handler(number, self._stop, number, asyncio.current_task())
        await super().async_start_new_kernel(**options)

    def _stop(self, number: int, run: Any) -> None:
        self.stopped_by, self.shutdown_kernel = number, "immediate"
        run.cancel()

    def output(self, outs: Any, msg: Any, display_id: str | None, cell_index: int) -> Any:
        if output := super().output(outs, msg, display_id, cell_index):
            say(output_text(output), nl=False, err=output.get("name") == "stderr")
        return output


def _manager(profile: str) -> KernelManager:
    log = logging.getLogger("space_kernels.run")
    handler = logging.StreamHandler()
    handler.addFilter(lambda record: not record.exc_info)  # the error is shown once, at the end
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    return KernelManager(profile, log=log)


def _named_profile(notebook: Any) -> str | None:
    kernel = str(notebook.metadata.get("kernelspec", {}).get("name", "")).lower()
    return kernel.removeprefix("space-") if kernel.startswith("space-") else None


def run_notebook(path: Path, profile: str | None, output: Path | None) -> None:
    notebook = read_notebook(path)
    if profile is not None or (named := _named_profile(notebook)) is None:
        _run(notebook, path, "python" if profile is None else profile, output)
        return
    if named != "python":  # it may have a network and secrets
        say(f"Using the profile {named!r}, which the notebook names.", err=True)
    try:
        _run(notebook, path, named, output)
    except NotFound as error:
        raise NotFound(
            f"{path} names the kernel space-{named}. {error.cause}",
            f"{error.fix} To run it on another profile, give --profile.",
        ) from error


def _run(notebook: Any, path: Path, profile: str, output: Path | None) -> None:
    if not (daemon := Client()).shared:  # a bad config or name is then refused with no daemon
        load_config(daemon.paths.config_file).profile(profile)
    saved = OutputFile(output) if output else None
    for cell in notebook.cells:
        if cell.cell_type == "code":  # or cells after a failure would keep an older run's results
            cell.outputs, cell.execution_count = [], None
    client = _PrintingClient(
        notebook,
        km=_manager(profile),
        resources={"metadata": {"path": str(path.absolute().parent)}},
        log=logging.Logger("nbclient", logging.CRITICAL),
    )
    failure = None
    try:
        client.execute(cleanup_kc=True)
    except (CellExecutionError, DeadKernelError, asyncio.CancelledError) as error:
        failure = getattr(error, "ename", "the kernel's death")
    cell = client.code_cells_executed
    if saved and (cell or not client.stopped_by):
        with saved.writing() as file:
            file.write(nbformat.writes(notebook).encode() + b"\n")
    if client.stopped_by:
        where = f"at code cell {cell}" if cell else "before the first cell"
        say(f"Interrupted {where} of {path}.", err=True)
        raise SystemExit(128 + client.stopped_by)
    if failure:
        raise SpaceKernelsError(
            f"Code cell {cell} of {path} failed with {failure}.",
            "Correct it; the cells after it did not run.",
        )
