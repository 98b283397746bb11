import pytest

from guest.folders import top_of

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
