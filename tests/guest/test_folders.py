import pytest

from guest.folders import top_of
from guest.mount.beside import data_directories

IN_USE = {"/usr", "/usr/local", "/root", "/tmp", "/opt", "/var"}


@pytest.mark.parametrize(
    ("folder", "top"),
    [
        ("/home/ada/project", "/home"),
        ("/opt/work/project", "/opt/work"),
        ("/tmp/a/b", "/tmp/a"),
        ("/var/tmp/a/b", "/var/tmp/a"),
        ("/root/project/notebooks", "/root/project"),
        ("/root/.cache/models/a", "/root/.cache/models/a"),
        ("/usr/local", "/usr/local"),
    ],
)
def test_a_mount_begins_where_the_guest_has_nothing_of_its_own(folder, top):
    assert top_of(folder, lambda path: path not in IN_USE) == top


def test_writes_are_watched_at_any_depth_but_not_in_the_system_or_an_environment(tmp_path):
    left_out = ("data/.cache", "usr/share/doc", "opt/conda/conda-meta", "opt/space/bin")
    for path in ("data/out", "usr/src/app", *left_out):
        (tmp_path / path).mkdir(parents=True)
    (tmp_path / "link").symlink_to("data")

    found = sorted(data_directories(str(tmp_path)))

    assert found == ["", "/data", "/data/out", "/opt", "/usr", "/usr/src", "/usr/src/app"]
