import pytest

from space_kernels.daemon.kernel.file_notices import MOST_LINES, FileNotices, not_found, text_of
from space_kernels.workspace.host.notices import Notice
from space_kernels.workspace.host.shares import Share

SHARES = [Share("/home/ada/project/notebooks", True, (), (), home="/home/ada")]
MISS = Notice("read_outside", "/p/data", "/p/data")


def told(*notices, in_cell=True, collector=None, **how):
    collector = collector if collector is not None else FileNotices()
    for notice in notices:
        collector.add(notice, in_cell=in_cell)
    return collector.take(**{"has_ended": True, **how})


def test_a_notice_is_told_once_but_again_to_a_cell_that_fails():
    collector = FileNotices()

    assert told(MISS, MISS, collector=collector) == [MISS]
    assert told(MISS, collector=collector) == []
    assert told(MISS, collector=collector, has_failed=True) == [MISS]


def test_a_miss_that_begins_a_write_is_told_as_the_write():
    write = Notice("write_outside", "/p/data", "/p")

    assert told(MISS, write) == [write]


def test_between_cells_only_failures_count():
    lost = Notice("lock_lost", "/p/db")

    assert told(MISS, lost, in_cell=False) == [lost]


def test_a_temporary_dot_file_is_not_mentioned():
    assert told(Notice("kept", "/p/.tmp1", "/p"), Notice("no_longer_kept", "/p/.tmp1", "/p")) == []


def test_a_flood_costs_a_few_lines_and_bounded_memory():
    collector = FileNotices()
    for cell in range(1000):
        flood = (Notice("read_outside", f"/{cell}/{n}", f"/{cell}/{n}") for n in range(10))
        assert len(told(*flood, collector=collector)) == MOST_LINES

    assert len(collector.wanted) == 20


def test_a_guests_path_stays_text_in_the_notice_and_its_command():
    notice = Notice("write_outside", "/p/\x1b[2J\n{step}", "/p/a b; rm x")

    text = text_of(notice, "k1", "python", lambda folder, write: None)

    assert text.isprintable()
    assert text.endswith("space-kernels share k1 '/p/a b; rm x' --write")


@pytest.mark.parametrize(
    ("path", "folder"),
    [
        ("/data/set/x.csv", "/data/set"),
        ("../data/x.csv", "/home/ada/project/data"),
        ("/root/models/w", "/home/ada/models"),
        ("x.csv", None),
        ("/home/ada/project/notebooks/x.csv", None),
        ("/tmp/x", None),
        ("/etc/x", None),
        ("/root/.cache/x", None),
    ],
)
def test_a_miss_that_the_host_never_saw_names_a_folder_that_could_be_shared(path, folder):
    notice = not_found(str(FileNotFoundError(2, "No such file or directory", path)), SHARES)

    assert (notice and notice.folder) == folder


def test_a_miss_that_was_shown_while_its_cell_ran_is_not_guessed_at_again():
    collector, guess = FileNotices(), Notice("not_found", "/p/data/x.csv", "/p/data")
    assert told(MISS, collector=collector, has_ended=False) == [MISS]
    assert told(guess, collector=collector, has_failed=True) == []

    collector.begin_cell()
    assert told(guess, collector=collector, has_failed=True) == [guess]
