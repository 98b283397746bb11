"""The boundary that the host enforces, whatever the guest sends."""

import errno
import os
import stat
import tempfile
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from space_kernels.errors import SpaceKernelsError
from space_kernels.workspace import calls
from space_kernels.workspace.calls import KEEP, pack
from space_kernels.workspace.host.server import WorkspaceServer
from space_kernels.workspace.rules import link_stays_within
from tests.support.proc import links_in

FILE, DIRECTORY = stat.S_IFREG | 0o644, stat.S_IFDIR | 0o755
STAGED = b"/" + calls.STAGING + b"0" * 32
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def furnish(top):
    root = top / "root"
    for name in (".git", "envs/venv", "repo/.ssh", "linked", "tidy/sub", "real"):
        (root / name).mkdir(parents=True)
    for name in ("file", ".env", ".git/config", "envs/venv/python", "repo/.ssh/key"):
        (root / name).write_text("text")
    (top / "outside").mkdir()
    for name in ("secret", "shared"):
        (top / "outside" / name).write_text("secret")
    (root / "out").symlink_to(top / "outside")
    (root / "leak").symlink_to(top / "outside/secret")
    (root / "linked/up").symlink_to("../file")
    (root / "tidy/sub/near").symlink_to("../other")
    (root / "alias").symlink_to("real")
    (root / "twin").hardlink_to(top / "outside/shared")
    os.mkfifo(root / "pipe")
    return root


def serve(root, writable=True):
    conceal = [root / "envs/venv", root / "alias/run", root / "later/run"]
    return WorkspaceServer(root, writable=writable, show=[".shown"], conceal=conceal)


def snapshot(*tops):
    return {
        path: (path.lstat().st_mode, path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
        for top in tops
        for path in (top, *top.rglob("*"))
    }


def descriptors_into(folder):
    """Not all of the process's, since other tests' threads open and close their own."""
    return [link for link in links_in("/proc/self/fd") if link.startswith(os.path.realpath(folder))]


def code(reply):
    return reply[0][0] if reply[0] else 0


def names(server, path):
    records, found, at = server.handle(pack(calls.LIST, path))[1], set(), 0
    while at < len(records):
        _, following, length, _ = calls.DIRENT.unpack_from(records, at)
        found.add(records[at + calls.DIRENT.size :][:length].decode())
        at = following
    return found - {".", ".."}


@pytest.fixture
def root(tmp_path):
    return furnish(tmp_path)


@pytest.fixture
def server(root):
    server = serve(root)
    yield server
    server.close()


REFUSALS = {
    "dot dot": (pack(calls.LOOKUP, b"/../outside"), errno.EINVAL),
    "relative path": (pack(calls.LOOKUP, b"file"), errno.EINVAL),
    "empty name": (pack(calls.LOOKUP, b"//etc"), errno.EINVAL),
    "null byte": (pack(calls.LOOKUP, b"/file\0"), errno.EINVAL),
    "long path": (pack(calls.LOOKUP, b"/a" * 3000), errno.ENAMETOOLONG),
    "huge read": (pack(calls.READ, b"/file", size=1 << 40), errno.EINVAL),
    "huge write": (pack(calls.WRITE, b"/file", bytes(calls.MAX_DATA + 1)), errno.EINVAL),
    "read through link": (pack(calls.READ, b"/out/secret", size=9), errno.ESTALE),
    "read link": (pack(calls.READ, b"/leak", size=9), errno.ESTALE),
    "list link": (pack(calls.LIST, b"/out"), errno.ESTALE),
    "write link": (pack(calls.WRITE, b"/leak", b"x"), errno.ESTALE),
    "create on link": (pack(calls.MAKE, b"/leak", b"", calls.RESIZE, FILE), errno.EEXIST),
    "chmod link": (pack(calls.CHANGE, b"/leak", flags=calls.SET_MODE), errno.EOPNOTSUPP),
    "write hard link": (pack(calls.WRITE, b"/twin", b"x"), errno.EPERM),
    "truncate hard link": (pack(calls.MAKE, b"/twin", b"", calls.RESIZE, FILE), errno.EPERM),
    "chmod hard link": (pack(calls.CHANGE, b"/twin", flags=calls.SET_MODE), errno.EPERM),
    "read pipe": (pack(calls.READ, b"/pipe", size=1), errno.ENOENT),
    "replace pipe": (pack(calls.RENAME, b"/file", b"/pipe"), errno.EACCES),
    "make device": (pack(calls.MAKE, b"/new", mode=stat.S_IFCHR), errno.EPERM),
    "make pipe": (pack(calls.MAKE, b"/new", mode=stat.S_IFIFO), KEEP),
    "make link": (pack(calls.MAKE, b"/new", b"file", mode=stat.S_IFLNK), KEEP),
    "move link": (pack(calls.RENAME, b"/leak", b"/results"), errno.EPERM),
    "move link's directory": (pack(calls.RENAME, b"/linked", b"/tidy/new"), errno.EPERM),
    "read dot file": (pack(calls.LOOKUP, b"/.env"), errno.ENOENT),
    "remove dot file": (pack(calls.UNLINK, b"/.env"), errno.ENOENT),
    "reveal dot file": (pack(calls.RENAME, b"/.env", b"/env"), errno.ENOENT),
    "replace dot file": (pack(calls.RENAME, b"/file", b"/.env"), KEEP),
    "make dot file": (pack(calls.MAKE, b"/.bashrc", mode=FILE), KEEP),
    "make hook": (pack(calls.MAKE, b"/.git/hook", mode=FILE), errno.ENOENT),
    "remove holder of dot entry": (pack(calls.RMDIR, b"/repo"), errno.ENOTEMPTY),
    "stage holder of dot entry": (pack(calls.RENAME, b"/repo", STAGED), errno.EPERM),
    "read concealed": (pack(calls.LOOKUP, b"/envs/venv/python"), errno.ENOENT),
    "make concealed behind link": (pack(calls.MAKE, b"/real/run", mode=FILE), errno.EACCES),
    "make concealed in other case": (pack(calls.MAKE, b"/envs/VENV", mode=FILE), errno.EACCES),
    "replace concealed": (pack(calls.RENAME, b"/tidy", b"/envs/venv"), errno.EACCES),
    "move concealed's parent": (pack(calls.RENAME, b"/envs", b"/new"), errno.EBUSY),
    "supply concealed's parent": (pack(calls.RENAME, b"/tidy", b"/later"), errno.EBUSY),
    "remove link to concealed": (pack(calls.UNLINK, b"/alias"), errno.ENOENT),
    "remove the folder": (pack(calls.RMDIR, b""), errno.EBUSY),
}


@pytest.mark.parametrize(("call", "expected"), REFUSALS.values(), ids=REFUSALS)
def test_a_call_across_the_boundary_is_refused_and_changes_nothing(server, root, call, expected):
    before = snapshot(root.parent)

    assert code(server.handle(call)) == expected
    assert snapshot(root.parent) == before


def test_listings_leave_out_what_is_hidden(server, root):
    (root / ".shown").touch()
    assert code(server.handle(pack(calls.MAKE, STAGED, mode=FILE))) == 0

    hidden = {".env", ".git", "alias", "pipe", STAGED[1:].decode()}
    assert names(server, b"") == set(os.listdir(root)) - hidden
    assert names(server, b"/envs") == set()


def test_setting_a_links_time_leaves_its_target_alone(server, root):
    before = snapshot(root.parent / "outside")

    server.handle(pack(calls.CHANGE, b"/leak", calls.TIMES.pack(0, 0, 7, 0), calls.SET_MTIME))

    assert (root / "leak").lstat().st_mtime == 7
    assert snapshot(root.parent / "outside") == before


def test_a_directory_moves_if_its_links_stay_within_it(server):
    assert code(server.handle(pack(calls.RENAME, b"/tidy", b"/repo/tidy"))) == 0


@pytest.mark.parametrize(
    ("target", "depth", "stays"),
    [
        (b"./a/b", 0, True),
        (b"../a", 1, True),
        (b"../a", 0, False),
        (b"a/../b", 5, False),
        (b"/a", 5, False),
        (b"a/.env", 5, False),
    ],
)
def test_a_link_stays_within_a_tree_only_if_no_other_link_can_divert_it(target, depth, stays):
    assert link_stays_within(target, depth) is stays


@pytest.mark.parametrize(
    "call",
    [
        pack(calls.WRITE, b"/file", b"x"),
        pack(calls.OPEN, b"/file", flags=calls.RESIZE),
        pack(calls.CHANGE, b"/file", flags=calls.RESIZE),
        pack(calls.CHANGE, b"/file", flags=calls.SET_MODE, mode=0o6755),
        pack(calls.MAKE, b"/new", mode=stat.S_IFREG | 0o6755),
    ],
)
def test_no_file_that_the_guest_touched_is_setuid(server, root, call):
    (root / "file").chmod(0o6755)

    assert code(server.handle(call)) == 0
    assert not (root / call[1][1:].decode()).stat().st_mode & 0o6000


def test_a_folder_within_a_concealed_one_is_not_served(root):
    with pytest.raises(SpaceKernelsError, match="may not see"):
        WorkspaceServer(root, writable=True, show=[], conceal=[root.parent])


def test_memory_does_not_grow_with_file_size(server, root):
    os.truncate(root / "file", 64 << 20)
    tracemalloc.start()
    server.handle(pack(calls.LOOKUP, b"/file"))
    for offset in range(0, 64 << 20, calls.MAX_DATA):
        server.handle(pack(calls.READ, b"/file", offset=offset, size=calls.MAX_DATA))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < 3 * calls.MAX_DATA


def paths(*parts, depth=3):
    return st.lists(st.sampled_from(parts), min_size=1, max_size=depth).map(
        lambda chosen: b"/" + "/".join(chosen).encode()
    )


WILD_PATHS = paths(
    *("file", "out", "leak", "twin", "pipe", "envs", "venv", ".git", ".env", "..", "secret", "new"),
    depth=2,
)
NUMBERS = st.integers(0, 9) | st.integers(-(2**63), 2**63 - 1)
WILD_CALLS = st.lists(st.binary(max_size=30), max_size=4) | st.builds(
    pack,
    st.integers(0, 17),
    WILD_PATHS | st.binary(max_size=9),
    WILD_PATHS | st.binary(min_size=24, max_size=24),
    st.integers(0, 255),
    st.sampled_from([FILE, DIRECTORY, stat.S_IFLNK]) | st.integers(0, 2**32 - 1),
    NUMBERS,
    NUMBERS,
)


@SEEDED
@given(st.lists(WILD_CALLS, min_size=10, max_size=30), st.booleans())
def test_malformed_calls_get_an_answer_and_reach_nothing_protected(messages, writable):
    with tempfile.TemporaryDirectory() as top:
        root = furnish(Path(top))
        protected = [Path(top, "outside"), root / ".git", root / ".env", root / "envs/venv"]
        protected += [] if writable else [root]
        before, server = snapshot(*protected), serve(root, writable)
        assert descriptors_into(top)

        replies = [server.handle(message) for message in messages]
        server.close()

        assert all(reply[0] == calls.OK or len(reply) == len(reply[0]) == 1 for reply in replies)
        assert snapshot(*protected) == before
        assert descriptors_into(top) == []


def write_at(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


PLAIN_PATHS = paths("a", "b", depth=2)
KINDS = ["create", "mkdir", "write", "truncate", "unlink", "rmdir", "rename"]
STEPS = st.tuples(st.sampled_from(KINDS), PLAIN_PATHS, PLAIN_PATHS, st.integers(0, 50))


@SEEDED
@given(st.lists(STEPS, min_size=10, max_size=40))
def test_calls_do_what_the_same_operations_do_to_a_real_folder(steps):
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        server = WorkspaceServer(Path(ours), writable=True, show=[], conceal=[])
        for kind, path, other, number in steps:
            plain = Path(theirs + path.decode())
            call, action, *arguments = {
                "create": (
                    pack(calls.MAKE, path, b"", calls.EXCLUSIVE, FILE),
                    os.mknod,
                    plain,
                ),
                "mkdir": (pack(calls.MAKE, path, mode=DIRECTORY), os.mkdir, plain),
                "write": (
                    pack(calls.WRITE, path, other, offset=number),
                    *(write_at, plain, number, other),
                ),
                "truncate": (
                    pack(calls.CHANGE, path, flags=calls.RESIZE, size=number),
                    *(os.truncate, plain, number),
                ),
                "unlink": (pack(calls.UNLINK, path), os.unlink, plain),
                "rmdir": (pack(calls.RMDIR, path), os.rmdir, plain),
                "rename": (
                    pack(calls.RENAME, path, other),
                    *(os.rename, plain, theirs + other.decode()),
                ),
            }[kind]
            try:
                action(*arguments)
            except OSError:
                assert code(server.handle(call)) != 0
            else:
                assert code(server.handle(call)) == 0

        assert names(server, b"") == set(os.listdir(theirs))
        for plain in Path(theirs).rglob("*"):
            path = bytes(plain)[len(theirs) :]
            if plain.is_dir():
                assert names(server, path) == set(os.listdir(plain))
            else:
                assert server.handle(pack(calls.READ, path, size=99))[1] == plain.read_bytes()
        server.close()
