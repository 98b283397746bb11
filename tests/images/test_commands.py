"""`image` commands, with real builds."""

import contextlib
import subprocess
import tarfile

import pytest

from space_kernels.images.library import Library
from tests.support.cache import link_images
from tests.support.cli import refusal, write_notebook
from tests.support.host import SMALL, Host

pytestmark = pytest.mark.native


@pytest.fixture
def own():
    with contextlib.closing(Host("process")) as host:
        link_images(host.paths.images)
        yield host


def ids(host):
    return {image["name"]: image["id"] for image in host.cli_json("image", "list")}


def test_a_failed_build_shows_its_output_and_keeps_the_old_image(own):
    before = ids(own)

    done = own.cli("image", "build", "shell", "--apt", "no-such-package")

    assert "Unable to locate package no-such-package" in refusal(done)
    assert ids(own) == before
    assert not list(own.paths.images.glob("draft-*"))


@pytest.mark.slow
def test_an_editable_requirement_is_copied_and_the_build_says_so(own, tmp_path):
    (tmp_path / "survey.py").write_text("EDITION = 1")
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "survey"\nversion = "1"')
    (tmp_path / "r.txt").write_text("-e .")
    check = "cd / && rm -r /build/local && python -c 'import survey'"

    done = own.cli("image", "build", "mine", "--minimal", "-r", tmp_path / "r.txt", "--run", check)

    assert done.returncode == 0, done.stderr
    assert f"a copy of {tmp_path}, so kernels will not see edits" in done.stderr


def test_an_exported_image_imports_with_no_build_tools_unless_it_is_damaged(own):
    archive = own.home / "shell.tar"
    assert own.cli("image", "export", "shell", archive).returncode == 0

    with contextlib.closing(Host("process")) as other:
        done = other.cli("image", "import", "moved", archive, env=other.env | {"PATH": ""})
        assert done.returncode == 0, done.stderr
        assert ids(other) == {"moved": ids(own)["shell"]}

        with tarfile.open(archive) as tar, archive.open("r+b") as file:
            file.seek(tar.getmember("root.disk").offset_data)
            file.write(b"junk")
        assert "does not match its SHA-256" in refusal(
            other.cli("image", "import", "moved", archive)
        )
        with archive.open("r+b") as file:
            file.truncate(2**20)
        assert "not a whole image" in refusal(other.cli("image", "import", "moved", archive))

        assert ids(other) == {"moved": ids(own)["shell"]}
        assert other.cli("image", "remove", "moved").returncode == 0
        assert not list(other.paths.images.glob("*/root.disk"))


def test_an_oci_archive_becomes_an_image_that_runs(own, tmp_path):
    script = """
        unsquashfs -q -n -no-xattrs -d root -excludes "$0" dev
        rm -r root/opt/space/python/share/jupyter/kernels/bash root/root
        umoci init --layout oci && umoci new --image oci:v1
        umoci insert --rootless --image oci:v1 root /
        umoci config --image oci:v1 --config.env FROM_IMAGE=yes \
            --config.env PATH=/opt/space/python/bin:/usr/bin
        tar -C oci -cf image.tar .
    """
    disk = Library(own.paths.images).get("shell").folder / "root.disk"
    subprocess.run(["sh", "-ec", script, disk], cwd=tmp_path, check=True)

    imported = own.cli("image", "import", "foreign", tmp_path / "image.tar")

    assert imported.returncode == 0, imported.stderr
    own.paths.config_file.write_text(
        f'vmm = "qemu"\n[profiles.python]\nimage = "foreign"\n{SMALL}pool = 0'
    )
    notebook = write_notebook(tmp_path / "a.ipynb", "import os; print(os.environ['FROM_IMAGE'])")
    done = own.cli("run", notebook)
    assert done.stdout == "yes\n", done.stderr
