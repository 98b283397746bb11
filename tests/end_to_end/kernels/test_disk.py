"""Snapshots of the guest's disk take what has changed, and are exact."""

import pytest

from space_kernels import SpaceKernelsError
from space_kernels.snapshots.sparse import read_data

pytestmark = pytest.mark.vm

# Each page that is written goes to the disk at once. `pages` has what the file should hold.
FILE = """
import mmap, os, random, threading
pages = [os.urandom(8) for _ in range(1024)]
with open('/var/pages', 'wb') as file:
    file.write(b''.join(page * 512 for page in pages))
fd, buffer = os.open('/var/pages', os.O_RDWR | os.O_DIRECT), mmap.mmap(-1, 4096)

def write(n, word=None):
    pages[n] = word or os.urandom(8)
    buffer[:] = pages[n] * 512
    os.pwrite(fd, buffer, n * 4096)

def keep_writing():
    while not stop.is_set():
        write(random.randrange(1024))

def wrong_pages():
    stop.set()
    writer.join()
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    with open('/var/pages', 'rb') as file:
        return [n for n, page in enumerate(pages) if file.read(4096) != page * 512]

stop, writer = threading.Event(), threading.Thread(target=keep_writing)
"""
TRACING = "/proc/1/root/mnt/tracing/instances/disk/tracing_on"


def checkpoint(host, notebook):
    """Its id, and the bytes of the disk that the store was given: None for all of it."""
    return host.do("checkpoint", notebook)["id"], host.client.call("last_disk_change")


def test_snapshots_under_a_busy_writer_are_exact_and_take_only_what_changed(host, start):
    notebook = start("small")
    notebook.run(FILE)
    assert checkpoint(host, notebook)[1] is None
    notebook.run("write(7); write(8, bytes(8))")
    assert 2 * 4096 <= checkpoint(host, notebook)[1] < 2**18

    notebook.run("writer.start()")
    taken = [checkpoint(host, notebook) for _ in range(3)]
    host.do("suspend", notebook)
    assert host.client.call("last_disk_change")
    host.do("resume", notebook)
    taken.append(checkpoint(host, notebook))

    assert None not in [changed for _, changed in taken]
    for snapshot, _ in taken[-1], taken[1]:
        host.do("rollback", notebook, snapshot=snapshot)
        assert notebook.value("wrong_pages()") == []


@pytest.mark.lanes("qemu")
def test_the_whole_disk_is_taken_after_a_missed_write_a_failed_save_or_a_pause(host, start):
    notebook = start("small")
    notebook.run(f"{FILE}\nstop.set(); writer.start()")
    checkpoint(host, notebook)

    notebook.run(f"os.system('echo 0 > {TRACING}'); write(1); os.system('echo 1 > {TRACING}')")
    assert checkpoint(host, notebook)[1] is None

    notebook.run("write(2)")
    host.client.call("fill_disk", full=True)
    try:
        with pytest.raises(SpaceKernelsError, match="full"):
            host.do("checkpoint", notebook)
    finally:
        host.client.call("fill_disk", full=False)
    assert checkpoint(host, notebook)[1] is None

    notebook.run("write(3)")
    host.do("pause", notebook)
    assert checkpoint(host, notebook)[1] is None

    notebook.run("write(4)")
    host.do("suspend", notebook)
    assert host.client.call("last_disk_change") < 2**18
    assert notebook.value("wrong_pages()") == []


@pytest.mark.lanes("qemu")
def test_a_file_that_is_shredded_as_the_manual_says_is_in_no_later_disk(host, start, tmp_path):
    notebook = start("small")
    notebook.run("!yes confidential | head -c 100000 | tr a-z A-Z > /var/plans")
    earlier = checkpoint(host, notebook)[0]

    notebook.run("!shred --iterations=0 --zero --remove /var/plans")

    for snapshot, has_it in (earlier, True), (checkpoint(host, notebook)[0], False):
        assert host.cli("export-disk", snapshot, tmp_path / snapshot).returncode == 0
        with open(tmp_path / snapshot, "rb") as disk:
            assert any(b"CONFIDENTIAL" in data for _, data in read_data(disk.fileno())) == has_it
