import json

import pytest

from space_kernels import SpaceKernelsError
from space_kernels.images.build import user_recipe
from space_kernels.images.kernelspec import choose_spec
from space_kernels.images.requirements import (
    frozen,
    in_place,
    projects,
    read_lines,
    read_requirements,
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_included_files_are_read_and_local_paths_attached(tmp_path, encoding):
    (tmp_path / "sub/pkg").mkdir(parents=True)
    (tmp_path / "sub/pkg/setup.py").touch()
    (tmp_path / "sub/more.txt").write_text("-e ./pkg[extra]\n-c pins.txt\n")
    (tmp_path / "sub/pins.txt").touch()
    text = "a==1 \\\r\n --hash=sha256:0  # why\r\n\r\n-r sub/more.txt\r\n-e git+https://x.test/b\r\n--pre"
    (tmp_path / "r.txt").write_bytes(text.encode(encoding))
    attachments = {}

    assert read_requirements(tmp_path / "r.txt", attachments).splitlines() == [
        "a==1   --hash=sha256:0",
        "./local/0/pkg[extra]",
        "-c ./local/1/pins.txt",
        "git+https://x.test/b",
        "--pre",
    ]
    assert list(attachments.values()) == [tmp_path / "sub/pkg", tmp_path / "sub/pins.txt"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working folder: a project, with another in libs/pkg."""
    root = tmp_path / "my project"
    for folder in (root, root / "libs/pkg"):
        folder.mkdir(parents=True)
        (folder / "pyproject.toml").touch()
    (root / "requirements").mkdir()
    monkeypatch.chdir(root)
    monkeypatch.setenv("HOME", str(tmp_path))
    return root


@pytest.mark.parametrize("file", ["r.txt", "requirements/dev.txt"])
@pytest.mark.parametrize(
    ("line", "folder", "rest"),
    [
        ("-e .", "", ""),
        (".", "", ""),
        ('-e ".[dev,test]"', "", "[dev,test]"),
        ("--editable=./libs/pkg", "libs/pkg", ""),
        ("-e libs/pkg", "libs/pkg", ""),
        ("libs/pkg/ ; os_name == 'posix'", "libs/pkg", " ; os_name == 'posix'"),
        ("-e . --config-settings a=b", "", " --config-settings a=b"),
        ("-e file:.#egg=mine", "", ""),
        ("-e file:libs/pkg", "libs/pkg", ""),
        ("-e URL", "", ""),
        ("URL#subdirectory=libs/pkg", "libs/pkg", ""),
        ("pkg[x] @ URL/libs/pkg", "libs/pkg", "[x]"),
        ("pkg @ ./libs/pkg", "libs/pkg", ""),
        ("-e file:///${PROJECT_ROOT}/libs/pkg", "libs/pkg", ""),
        ('-e "${HOME}/my project"', "", ""),
    ],
)
def test_every_spelling_of_a_local_project_is_found(project, file, line, folder, rest):
    (project / file).write_text(line.replace("URL", project.as_uri()))
    (project / "outer.txt").write_text(f"-r file:{file}")
    attachments = {}

    text = read_requirements(project / "outer.txt", attachments)

    assert projects(attachments) == [project / folder]
    assert text == f"./{next(iter(attachments))}{rest}"


def test_a_project_named_twice_is_copied_once_and_a_wheel_is_no_project(project):
    (wheel := project / "a-1-py3-none-any.whl").touch()
    lines = ["-e .", ".[dev]", f"a @ {wheel.as_uri()}", "b @ https://x.test/b.zip", "c[d]>=1"]
    attachments = {}

    text = read_lines(lines, project / "environment.yml", attachments)

    assert text.splitlines() == [
        *("./local/0/my_project", "./local/0/my_project[dev]", f"./local/1/{wheel.name}"),
        *lines[3:],
    ]
    assert projects(attachments) == [project]
    assert in_place(text, attachments).splitlines()[2] == wheel.as_uri()


def test_paths_in_a_conda_file_start_from_its_folder(project):
    (project / "libs/pkg/more").mkdir()
    (project / "libs/pkg/more/r.txt").write_text("-e .")
    attachments = {}

    read_lines(["-r more/r.txt"], project / "libs/pkg/environment.yml", attachments)

    assert projects(attachments) == [project / "libs/pkg"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("-r r.txt", "includes itself"),
        ("./a.whl", "missing"),
        ("a @ file:///no/such/work", "missing"),
        ("-e .", "no pyproject.toml or setup.py"),
        ("-e git+file:///src/a", "folder of a checkout"),
    ],
)
def test_a_bad_requirements_file_is_refused_before_the_build(tmp_path, monkeypatch, text, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "r.txt").write_text(text)

    with pytest.raises(SpaceKernelsError, match=cause):
        read_requirements(tmp_path / "r.txt", {})


def test_an_environment_is_pinned_and_its_local_packages_are_named(tmp_path):
    origins = {
        "plain": None,
        "mine": {"url": "file:///src", "dir_info": {"editable": True}},
        "cloned": {"url": "https://x.test/c", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
    }
    for name, origin in origins.items():
        info = tmp_path / f"lib/python3.11/site-packages/{name}-1.2.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.2\n")
        if origin:
            (info / "direct_url.json").write_text(json.dumps(origin))

    assert frozen(tmp_path) == ("cloned @ git+https://x.test/c@abc\nplain==1.2", ["mine"])


def test_the_users_pins_are_not_overruled_by_ours():
    recipe = user_recipe("numpy==2.1", {}, ["jq, graphviz"], [], None, minimal=False)

    assert recipe.requirements[0] == "numpy==2.1"
    assert "numpy\n" in recipe.requirements[1]
    assert recipe.apt == ("jq", "graphviz")
    with pytest.raises(SpaceKernelsError, match="cannot be a Debian package"):
        user_recipe("", {}, ["--evil"], [], None, minimal=False)


def test_the_kernel_is_the_named_one_or_python3_or_the_only_one():
    r, python = "/usr/share/jupyter/kernels/ir", "/opt/share/jupyter/kernels/python3"
    cached = "/opt/pkgs/x/share/jupyter/kernels/python3"
    listing = "".join(f"{folder}/kernel.json\n" for folder in (r, python, cached))

    assert (choose_spec(listing, "IR"), choose_spec(listing, None)) == (r, python)
    assert choose_spec(f"{r}/kernel.json", None) == r
    with pytest.raises(SpaceKernelsError, match="one of: ir, python3"):
        choose_spec(listing, "julia")
