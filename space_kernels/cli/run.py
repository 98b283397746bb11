"""`run`: executes a notebook in a VM."""

from pathlib import Path

import click


@click.command()
@click.argument("notebook", type=click.Path(path_type=Path))
@click.option("--profile", help="Default: that of the notebook's space-* kernel, or else python.")
@click.option("--output", type=click.Path(path_type=Path), help="Save the executed notebook here.")
def run(notebook: Path, profile: str | None, output: Path | None) -> None:
    """Execute NOTEBOOK in a microVM, even if it names a host kernel, and print its outputs."""
    from space_kernels.cli.notebooks import run_notebook  # nbclient is slow to import

    run_notebook(notebook, profile, output)
