"""Kernels that are not ipykernel, from an image that `image build` made."""

import contextlib
import os

import msgspec
import pytest

from space_kernels.images.library import FILES, Library
from tests.support.host import SMALL

pytestmark = pytest.mark.vm


@pytest.mark.slow("firecracker")
def test_bash_runs_from_a_warm_snapshot_with_its_own_randomness(host, start, tmp_path):
    folder = tmp_path / "it's $here"
    folder.mkdir()
    with host.also(f'[profiles.shell]\nimage = "shell"\n{SMALL}pool = 0\npass_env = ["WANTED"]'):
        env = os.environ | {"WANTED": "a 'b'\n$(c)"}
        first, second = (start("shell", cwd=str(folder), env=env) for _ in range(2))

    cells = [
        each.run("cut -d' ' -f22 /proc/$$/stat; echo $RANDOM $RANDOM") for each in (first, second)
    ]

    (born, numbers), (twin_born, twin_numbers) = (cell.stdout.splitlines() for cell in cells)
    assert born == twin_born
    assert numbers != twin_numbers
    assert cells[0].reply["header"]["session"] != cells[1].reply["header"]["session"]
    assert cells[0].reply["content"]["execution_count"] == 1
    assert first.run('echo "$PWD|$WANTED"').stdout.replace("\r", "") == f"{folder}|a 'b'\n$(c)\n"
    assert first.run("echo '{\"a\": 42}' | jq -M .a").stdout.strip() == "42"


@pytest.mark.slow("firecracker")
def test_a_language_that_cannot_be_reseeded_starts_afresh_in_each_clone(host, start, tmp_path):
    library = Library(host.paths.images)
    shell = library.get("shell")
    with library.draft("unknown") as draft:
        for name in FILES:
            (draft / name).hardlink_to(shell.folder / name)
        library.publish(
            "unknown", draft, msgspec.structs.replace(shell.manifest.kernel, language="?")
        )

    with contextlib.ExitStack() as stack:
        stack.callback(library.remove, "unknown")
        stack.enter_context(host.also(f'[profiles.other]\nimage = "unknown"\n{SMALL}pool = 0'))
        notebook = start("other")

    assert notebook.run("pwd").stdout.strip() == str(tmp_path)
