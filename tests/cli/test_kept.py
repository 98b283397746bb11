"""`kept`, on folders as a hostile kernel could leave them."""

import json
import os
import subprocess
import tarfile

import pytest
from click.testing import CliRunner

from space_kernels.cli.main import main

KEPT = {
    ".space-kernels/.gitignore": "*\n",
    ".space-kernels/_git/config": "kernel's",
    ".space-kernels/_git/.space-kernels/@HEAD": "lconfig",
    "sub/.space-kernels/.gitignore": "*\n",
    "sub/.space-kernels/@link": "l../data.csv",
    "sub/.space-kernels/@pipe": "p",
    "sub/.space-kernels/@socket": "s",
}
HOSTS = {".git/config": "host's", "data.csv": "1", "sub/a.py": ""}


def plant(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


def kept(*arguments, status=0):
    done = CliRunner().invoke(main, ["kept", *map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


@pytest.fixture
def project(tmp_path, monkeypatch):
    plant(folder := tmp_path / "project", KEPT | HOSTS)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("SPACE_KERNELS_HOME", str(tmp_path / "home"))
    yield folder
    assert not (tmp_path / "home").exists()  # as it would if a daemon had been asked


def test_the_outermost_entries_are_listed_as_kernels_name_them(project):
    assert [line.split() for line in kept().stdout.splitlines()[1:]] == [
        ["folder", "8", "bytes", ".git"],
        ["link", "sub/link", "->", "../data.csv"],
        ["pipe", "sub/pipe"],
        ["socket", "sub/socket"],
    ]
    assert json.loads(kept("list", "sub/link", "--json").stdout) == [
        {"path": f"{project}/sub/link", "kind": "link", "size": 0, "target": "../data.csv"}
    ]


def test_names_and_targets_stay_one_line_of_text(project):
    plant(project, {".space-kernels/@a\n\x1b[31m\u202e\udcff": "l\x1b]0;title\x07\r\n"})

    assert r"a\n\x1b[31m\u202e\udcff -> \x1b]0;title\x07\r\n" in kept().stdout
    kept("export", ".", "../out.tar")


def test_an_export_unpacks_with_tar_into_a_folder_of_its_own(project):
    (project / ".space-kernels/_git/config").chmod(0o6777)

    done = kept("export", ".", "../out.tar")
    subprocess.run(["tar", "xpf", "../out.tar"], check=True)

    unpacked = project / "kept/project"
    assert (unpacked / ".git/HEAD").read_text() == "kernel's"
    assert (unpacked / ".git/config").stat().st_mode & 0o7777 == 0o755
    assert os.readlink(unpacked / "sub/link") == "../data.csv"
    assert (unpacked / "sub/pipe").is_fifo()
    assert "sub/socket: A tar file cannot hold a socket" in done.stderr
    assert (project / ".git/config").read_text() == "host's"
    assert "exists already" in kept("export", ".", "data.csv", status=1).stderr
    assert (project / "data.csv").read_text() == "1"


def test_no_member_of_an_export_climbs_or_lies_beneath_a_link(project):
    traps = {"@.git": "l/etc", "@sub": "l/etc", "_./up": "", "@..": "l/etc", "_/same": ""}
    plant(project / ".space-kernels", traps)

    done = kept("export", ".", "../out.tar")

    with tarfile.open("../out.tar") as archive:
        members = {each.name.removeprefix("kept/project/"): each.linkname for each in archive}
    assert members == {
        ".git": "",
        ".git/config": "",
        ".git/HEAD": "config",
        "sub/link": "../data.csv",
        "sub/pipe": "",
    }
    assert done.stderr.count("Another entry has the name of this link") == 2


def test_no_link_is_followed(project, tmp_path):
    plant(outside := tmp_path / "outside", others := {"_a": "private", ".space-kernels/_b": ""})
    for link in ("away", ".git/.space-kernels", ".space-kernels/_x", ".space-kernels/_git/y"):
        (project / link).symlink_to(outside)
    (project / ".space-kernels/@z").symlink_to(outside / "_a")

    listed = {os.path.basename(e["path"]) for e in json.loads(kept("list", "--json").stdout)}
    kept("export", ".", "../out.tar")
    kept("delete", ".", "--yes")

    assert listed == {".git", ".x", "z", "link", "pipe", "socket"}
    assert b"rivate" not in (tmp_path / "out.tar").read_bytes()
    assert files_in(outside) == others


def test_deleting_needs_consent_and_takes_only_what_was_named(project):
    assert "Add --yes" in kept("delete", ".git", status=1).stderr
    assert "keep nothing at 'data.csv'" in kept("delete", "data.csv", "--yes", status=1).stderr
    assert files_in(project) == KEPT | HOSTS
    (project / ".space-kernels/_git").chmod(0o500)

    kept("delete", ".git", "--yes")
    assert files_in(project) == HOSTS | {k: v for k, v in KEPT.items() if k.startswith("sub/")}

    kept("delete", ".", "--yes")
    assert files_in(project) == HOSTS
    assert list(project.rglob(".space-kernels")) == []


def test_a_tree_of_any_depth_hides_nothing_else(project):
    (project / (".space-kernels/_deep" + "/a" * 300)).mkdir(parents=True)

    done = kept()

    assert ("sub/link" in done.stdout, "200 folders deep" in done.stderr) == (True, True)
    kept("delete", ".deep", "--yes")
    assert ".deep" not in kept().stdout
