"""Reads, executes and saves a notebook for the `run` command."""

import json
import logging
import os
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError

from space_kernels.base import files
from space_kernels.cli.terminal import say
from space_kernels.client.daemon import Client
from space_kernels.config.settings import load_config
from space_kernels.errors import SpaceKernelsError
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


def run_notebook(path: Path, profile: str, output: Path | None) -> None:
    if not (daemon := Client()).shared:  # a bad config or name is then refused with no daemon
        load_config(daemon.paths.config_file).profile(profile)
    notebook = read_notebook(path)
    if output and (output.is_dir() or not os.access(output.absolute().parent, os.W_OK)):
        raise SpaceKernelsError(
            f"Cannot write {output}.", "Give --output a file in a folder that you can write to."
        )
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
    except (CellExecutionError, DeadKernelError) as error:
        failure = getattr(error, "ename", "the kernel's death")
    if output:
        files.write_atomically(output, nbformat.writes(notebook).encode() + b"\n", 0o644)
    if failure:
        raise SpaceKernelsError(
            f"Code cell {client.code_cells_executed} of {path} failed with {failure}.",
            "Correct it; the cells after it did not run.",
        )
