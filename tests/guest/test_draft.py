"""A draft behaves as a folder of its own would, and only `apply` changes the host's."""

import base64
import contextlib
import copy
import os
import random
import shutil
import stat

import pytest

from guest.mount.draft import Draft
from guest.mount.spares import Spares
from space_kernels.daemon.workspace import draft as on_host
from space_kernels.errors import NotFound, SpaceKernelsError
from space_kernels.workspace import calls
from space_kernels.workspace.calls import DIRENT, failure, pack
from space_kernels.workspace.folder import Folder
from space_kernels.workspace.host.visitor import Visitor
from space_kernels.workspace.rules import Rules
from space_kernels.workspace.stamps import Stamp
from tests.history.support import FILE, host_writes, random_call, view_of


class Kernel:
    """The guest's half, with its calls answered at once."""

    def __init__(self, root, disk, stack):
        self.root, self.disk, self._stack = root, disk, stack
        self._reading = stack.enter_context(contextlib.closing(view_of(root, writable=False)))
        self.files = Visitor(stack.enter_context(contextlib.closing(view_of(root))))
        self.draft = Draft(disk / "draft", Spares(disk))
        self.draft.show(os.fsencode(root), [])

    def fork(self, disk):
        fork = Kernel(self.root, shutil.copytree(self.disk, disk, symlinks=True), self._stack)
        fork.draft._bases = copy.copy(self.draft._bases)
        return fork

    def handle(self, call):
        def work():
            return (yield call[:3])

        steps = self.draft.over(work())
        try:
            asked = next(steps)
            while True:
                reply = self._reading.handle([*asked, b""])[0]
                asked = steps.throw(failure(reply[0][0])) if reply[0] else steps.send(reply)
        except StopIteration as done:
            return done.value, []
        except OSError as error:
            return [bytes([error.errno])], []

    def save(self, name, data):
        files, path = Visitor(self), os.fsencode(self.root / name)
        files.ask(pack(calls.MAKE, path, b"", calls.RESIZE, FILE))
        files.write(path, 0, data)

    def order(self, op, after="", path="", **given):
        if op == "draft_changes":
            found = [*self.draft.changes(bytes.fromhex(after))][:3]
            return {"entries": [(path.hex(), *stamps) for path, *stamps in found]}
        if op == "draft_applied":
            return self.draft.applied(bytes.fromhex(path), *given.values())
        data = base64.b64encode(self.draft.content(bytes.fromhex(path), **given)).decode()
        return {"data": data, "stamp": self.draft.stamp_of_copy(bytes.fromhex(path))}

    def changes(self):
        return on_host.changes(on_host.GuestDraft(self.order, str(self.root), 2**30), self.files)

    def apply(self, *paths):
        return on_host.apply(
            on_host.GuestDraft(self.order, str(self.root), 2**30), self.files, paths
        )


class Model:
    """A plain folder, at the path that calls name."""

    def __init__(self, top):
        self.top, self._folder = top, Folder(top, Rules())

    def handle(self, call):
        return self._folder.handle(call[:3]), []


def seen(server, path):
    """The whole tree, as its calls show it."""
    files, found = Visitor(server), {}
    for folder in (pending := [os.fsencode(path)]):
        names, cursor = [], calls.CURSOR.pack(0)
        while cursor:
            place = {"mode": sum(cursor[8:]), "offset": calls.CURSOR.unpack_from(cursor)[0]}
            _, page, cursor = server.handle([*pack(calls.LIST, folder, **place), b""])[0]
            while page:
                length = DIRENT.unpack_from(page)[2]
                names.append(page[DIRENT.size : DIRENT.size + length])
                page = page[DIRENT.size + length + -length % 8 :]
        assert len(names) == len({*names})
        for entry in (folder + b"/" + name for name in names if name not in (b".", b"..")):
            mode = files.stamp(entry).mode
            pending += [entry] * stat.S_ISDIR(mode)
            reading = pack(calls.READLINK if stat.S_ISLNK(mode) else calls.READ, entry, size=2**20)
            found[entry] = mode, None if stat.S_ISDIR(mode) else files.ask(reading)
    return found


@pytest.fixture
def kernel(tmp_path):
    (tmp_path / "work").mkdir()
    with contextlib.ExitStack() as stack:
        yield Kernel(tmp_path / "work", tmp_path / "disk", stack)


def linux_would_pass(model, call):
    """The guest's Linux refuses the others before they reach a file system."""
    files, call = Visitor(model), calls.unpack(call)
    try:
        found, parent = files.stamp(call.path), files.stamp(os.path.dirname(call.path))
        other = files.stamp(call.data) if call.operation == calls.RENAME else None
    except OSError:
        return False
    is_directory = bool(found and stat.S_ISDIR(found.mode))
    if call.operation == calls.MAKE:
        return bool(parent and stat.S_ISDIR(parent.mode)) and (
            not found or stat.S_ISREG(found.mode)
        )
    if not found:
        return False
    if call.operation == calls.RENAME:
        above = files.stamp(os.path.dirname(call.data))
        is_nested = any((a + b"/").startswith(b + b"/") for a, b in [call[5:], call[:4:-1]])
        is_alike = not other or stat.S_ISDIR(other.mode) == is_directory
        return bool(above and stat.S_ISDIR(above.mode)) and is_alike and not is_nested
    if call.operation in (calls.UNLINK, calls.RMDIR):
        return is_directory == (call.operation == calls.RMDIR)
    return stat.S_ISREG(found.mode) or (is_directory and call.flags == calls.SET_MODE)


@pytest.mark.parametrize("seed", range(25))
def test_random_work_with_forks_and_applies_matches_a_plain_folder(kernel, tmp_path, seed):
    chance, root, host = random.Random(seed), kernel.root, kernel.files._server
    (tmp_path / f"model{root}").mkdir(parents=True)
    model, applied = Model(tmp_path / "model"), {}

    for step in range(12):
        for _ in range(chance.randrange(60)):
            if linux_would_pass(model, call := random_call(chance, root, links=False)):
                assert kernel.handle(call)[0][0] == model.handle(call)[0][0], call
        data = chance.randbytes(5)  # the kernel reads the live folder
        for folder in (root, tmp_path / f"model{root}"):
            host_writes(folder / "hosts", data)
        applied[os.fsencode(root / "hosts")] = FILE, data

        assert seen(kernel, root) == seen(model, root)
        assert seen(host, root) == applied
        assert bool(kernel.changes()) >= (seen(model, root) != applied)
        match chance.choice(["fork", "apply", "some", None]):
            case "fork":
                parent, kernel = kernel, kernel.fork(tmp_path / f"fork{step}")
                parent.save("parents", b"own")
            case "apply":
                assert not kernel.apply().refused
                applied = seen(host, root)
                assert applied == seen(model, root)
                assert not kernel.changes()
            case "some" if changes := kernel.changes():
                path = os.fsencode(root / chance.choice(changes).path)
                refused = kernel.apply(os.fsdecode(path)).refused
                applied = seen(host, root)
                assert refused or applied.get(path) == seen(model, root).get(path)


def test_changes_have_a_diff_for_text_and_the_hosts_later_work_is_never_overwritten(kernel):
    for name in ("edited", "raced", "deleted"):
        host_writes(kernel.root / name, b"one\ntwo\n")
    for name in ("edited", "raced", "both_made"):
        kernel.save(name, b"one\n2")
    kernel.save("binary", b"\0")
    kernel.save(".pytest_cache", b"")
    Visitor(kernel).remove(os.fsencode(kernel.root / "deleted"), Stamp(FILE))
    for name in ("raced", "both_made"):
        host_writes(kernel.root / name, b"host")

    changes = {each.path: each for each in kernel.changes()}

    assert {path: (each.kind, each.conflict) for path, each in changes.items()} == {
        "binary": ("added", False),
        "both_made": ("added", True),
        "deleted": ("deleted", False),
        "edited": ("modified", False),
        "raced": ("modified", True),
    }
    assert changes["edited"].diff.endswith(" one\n-two\n+2\n\\ No newline at end of file\n")
    assert changes["binary"].diff is None
    with pytest.raises(NotFound, match="no change to other"):
        kernel.apply("edited", "other")
    result = kernel.apply()
    assert (result.paths, [*result.refused]) == (
        ["binary", "deleted", "edited"],
        ["both_made", "raced"],
    )
    assert {each.name: each.read_bytes() for each in kernel.root.iterdir()} == {
        "binary": b"\0",
        "edited": b"one\n2",
        "raced": b"host",
        "both_made": b"host",
    }


@pytest.mark.parametrize(
    "entry",
    [
        lambda root: (f"{root}/../outside".encode().hex(), None, [FILE, 0, 0]),
        lambda root: (f"{root}side".encode().hex(), None, [FILE, 0, 0]),
        lambda root: (f"{root}/again".encode().hex(), None, [FILE, 0, 0]),
        lambda root: (f"{root}/x".encode().hex(), None, [FILE, -1, 0]),
        lambda root: ("not hex", None, None),
        lambda root: 5,
    ],
)
def test_a_guest_that_lies_about_its_draft_writes_nothing(kernel, tmp_path, entry):
    kernel.order = lambda *_, **__: {"entries": [entry(kernel.root)]}

    with pytest.raises(SpaceKernelsError, match="malformed"):
        kernel.apply()

    assert sorted(each.name for each in tmp_path.iterdir()) == ["disk", "work"]
    assert not [*kernel.root.iterdir()]


def test_apply_keeps_to_the_workspaces_rules(kernel):
    (kernel.root / ".env").write_text("host")
    kernel.save(".env", b"kernel")
    Visitor(kernel).make(os.fsencode(kernel.root / "link"), stat.S_IFLNK | 0o777, b"/etc")

    assert kernel.apply().kept == [".env", "link"]

    assert (kernel.root / ".env").read_text() == "host"
    assert not any(each.is_symlink() for each in kernel.root.rglob("*"))
