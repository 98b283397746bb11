"""What a guest pays for its first write to a page, which Firecracker tracks in pages of 4 KiB."""

from tests.bench.measure import compared, in_turns
from tests.bench.resumes import holding

WRITE = """
import mmap, time
def write():
    began = time.perf_counter()
    pages[::4096] = b'x' * (len(pages) // 4096)
    return time.perf_counter() - began
pages = mmap.mmap(-1, 200 * 2**20, mmap.MAP_PRIVATE)
first = write()
"""


def rows(host, plan):
    if host.lane != "firecracker":
        return

    def seconds():
        with holding(host, WRITE) as notebook:
            return notebook.value("first, write(), write()")

    (samples,) = in_turns(plan.rounds["tracking"], seconds, warm_up=0)
    first, tracked, again = zip(*samples, strict=True)
    against = "pages that were just written"
    yield compared("Write to each page of 200 MiB, for the first time", first, again, against)
    yield compared("Write to each page of 200 MiB, after a snapshot", tracked, again, against)
