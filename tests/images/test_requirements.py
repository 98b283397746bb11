import json

import pytest

from space_kernels import SpaceKernelsError
from space_kernels.images.build import user_recipe
from space_kernels.images.kernelspec import choose_spec
from space_kernels.images.requirements import frozen, read_requirements


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_included_files_are_read_and_local_paths_attached(tmp_path, encoding):
    (tmp_path / "sub/pkg").mkdir(parents=True)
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


@pytest.mark.parametrize(
    ("text", "cause"), [("-r r.txt", "includes itself"), ("./a.whl", "missing")]
)
def test_a_bad_requirements_file_is_refused_before_the_build(tmp_path, text, cause):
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
