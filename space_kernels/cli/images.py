"""`image build`, `import`, `export`, `list` and `remove`."""

import os
import sys
from pathlib import Path

import click

from space_kernels.base.paths import Paths
from space_kernels.base.units import format_size
from space_kernels.cli.terminal import json_option, say, say_json, say_table, step, warn
from space_kernels.images import conda, transfer
from space_kernels.images import requirements as requirement_files
from space_kernels.images.build import build_image, user_recipe
from space_kernels.images.environment_file import read_environment
from space_kernels.images.library import Library

_kernel_option = click.option("--kernel", help="The kernelspec in the image. Default: python3.")


def _library() -> Library:
    return Library(Paths.from_environment().images)


def _say_how_to_use(name: str) -> None:
    say(f'To use it, set image = "{name}" in a profile and run: space-kernels setup')


def _copy_warning(project: Path) -> str:
    source = project / "src" if (project / "src").is_dir() else project
    return (
        f"The image holds a copy of {project}, so kernels will not see edits there, even with -e. "
        "Build it again after an edit. Or, if the folder is in the workspace, start the notebook "
        f"with: import sys; sys.path.insert(0, {str(source)!r})"
    )


@click.group()
def image() -> None:
    """The disks that kernels start from."""


@image.command()
@click.argument("name")
@click.option("--apt", multiple=True, metavar="PACKAGES", help="Debian packages to add.")
@click.option(
    "-r",
    "--requirements",
    multiple=True,
    type=click.Path(path_type=Path),
    help="A requirements.txt.",
)
@click.option(
    "--conda", "conda_file", type=click.Path(path_type=Path), help="A conda environment.yml."
)
@click.option("--python", metavar="VERSION", help="The version of Python, such as 3.12.")
@click.option("--from-venv", is_flag=True, help="Install what the active environment has.")
@click.option("--minimal", is_flag=True, help="Leave out numpy, pandas, matplotlib, ipywidgets.")
@click.option("--run", multiple=True, metavar="COMMAND", help="Run this in the image, last.")
@_kernel_option
def build(
    name: str,
    apt: tuple[str, ...],
    requirements: tuple[Path, ...],
    conda_file: Path | None,
    python: str | None,
    from_venv: bool,
    minimal: bool,
    run: tuple[str, ...],
    kernel: str | None,
) -> None:
    """Build the image NAME. If the build fails, the old image stays."""
    attachments: requirement_files.Attachments = {}
    texts = [requirement_files.read_requirements(path, attachments) for path in requirements]
    file = None
    if conda_file:
        file = read_environment(conda_file, warn)
        texts.insert(0, requirement_files.read_lines(file.pip, conda_file, attachments))
    if from_venv:
        active = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX") or sys.prefix
        pins, left_out = requirement_files.frozen(Path(active))
        texts.append(pins)
        if left_out:
            warn(f"Left out, as they came from local files: {', '.join(left_out)}")
    text = "\n".join(filter(None, texts))
    recipe = user_recipe(
        text,
        attachments,
        apt,
        run,
        kernel,
        minimal=minimal or from_venv or bool(file),
        environment=conda.plan(file, python, text, warn),
    )
    with step(f"Building the image {name!r}") as progress:
        build_image(_library(), name, recipe, progress)
    for project in requirement_files.projects(attachments):  # last, where it is not scrolled away
        warn(_copy_warning(project))
    _say_how_to_use(name)


@image.command("import")
@click.argument("name")
@click.argument("source")
@_kernel_option
def import_(name: str, source: str, kernel: str | None) -> None:
    """Make the image NAME from an exported image, an OCI archive or an OCI reference."""
    with step(f"Importing {source}") as progress:
        transfer.import_image(_library(), name, source, kernel, progress)
    _say_how_to_use(name)


@image.command()
@click.argument("name")
@click.argument("file", type=click.Path(path_type=Path, dir_okay=False))
def export(name: str, file: Path) -> None:
    """Write the image NAME, with its Linux, to FILE, for a host that cannot build."""
    transfer.export_image(_library().get(name), file)


@image.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the images."""
    library = _library()
    rows = []
    for name in library.names():
        found = library.get(name)
        size = found.size if as_json else format_size(found.size)
        language = found.manifest.kernel.language
        rows.append({"name": name, "id": found.id, "language": language, "size": size})
    if as_json:
        say_json(rows)
    else:
        say_table([("NAME", "ID", "LANGUAGE", "SIZE"), *(list(row.values()) for row in rows)])


@image.command()
@click.argument("name")
def remove(name: str) -> None:
    """Remove the image NAME. Kernels that run on it carry on."""
    _library().remove(name)
