from pathlib import Path

import pytest

from space_kernels import SpaceKernelsError
from space_kernels.workspace.host.shares import Share, check_mountable, concealed, project_root


@pytest.mark.parametrize(
    ("marker", "root"),
    [
        ("/home/u/p/.git", "/home/u/p"),
        ("/home/u/.git", "/home/u/p/a"),
        ("/home/u/p/pyproject.toml", "/home/u/p/a"),
    ],
)
def test_the_project_root_has_a_hidden_marker_and_is_below_home(marker, root):
    assert project_root(Path("/home/u/p/a"), Path("/home/u"), Path(marker).__eq__) == Path(root)


@pytest.mark.parametrize("root", ["/", "/usr", "/opt", "/etc/x", "/proc/1", "/var"])
def test_a_folder_that_would_cover_the_guests_system_is_refused(root):
    with pytest.raises(SpaceKernelsError, match="cannot be shared"):
        check_mountable(Path(root))


@pytest.mark.parametrize("root", ["/tmp", "/root", "/usr/src/app", "/opt/app", "/var/lib/app"])
def test_usual_homes_of_notebooks_can_be_shared(root):
    assert check_mountable(Path(root)) is None


def test_an_environment_is_hidden_whole_unless_the_notebook_is_in_it():
    assert concealed(Path("/p"), [], ["/p/venv"]) == [Path("/p/venv")]
    assert {Path("/p/bin"), Path("/p/lib")} < set(concealed(Path("/p"), [], ["/p"]))
    assert Path("/p") not in concealed(Path("/p"), [], ["/p"])


def test_a_share_follows_a_folder_at_or_above_it_and_the_guest_keeps_its_path():
    share = Share("/w/a/b", True, (), ("/w/a/b/venv", "/keys"))
    moved = share.moved("/w/a", "/w/c").moved("/w/c/b", "/w/d")
    assert (moved.root, moved.on_host) == ("/w/a/b", "/w/d")
    assert {"/w/d/venv", "/keys"} <= set(moved.conceal)
    assert share.moved("/w/a/b/below", "/w/x") == share.moved("/w/a/bb", "/w/x") == share


def test_a_moved_share_takes_a_folder_by_either_name(tmp_path):
    (tmp_path / "new/sub").mkdir(parents=True)
    old, new = str(tmp_path / "old"), str(tmp_path / "new")
    share = Share(old, True, (), ()).moved(old, new)
    assert share.cwd(f"{old}/sub") == share.cwd(f"{new}/sub") == f"{old}/sub"
    assert share.cwd(f"{new}/missing") == share.cwd("/") == old
