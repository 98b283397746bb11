"""What a snapshot pins, on its way between hosts."""

import time

import pytest

from space_kernels import SpaceKernelsError
from space_kernels.base.paths import Paths
from space_kernels.config.settings import Profile
from space_kernels.config.source import ConfigSource
from space_kernels.daemon.storage import formats, replication
from space_kernels.daemon.storage.cleanup import Cleanup
from space_kernels.daemon.storage.user_storage import AUTOMATIC, UserStorage
from space_kernels.images.library import GuestKernel
from tests.snapshots.support import MIB, noise

PINNED = {"agent.disk": noise(100), "root.disk": noise(2 * MIB), "firecracker": noise(5000)}
KERNEL = GuestKernel(("python",), "python", {})
SPEC = formats.VmSpec(Profile("p", "P"), KERNEL, None, "firecracker", {}, {}, False, "t1")


@pytest.fixture
def storage(place, tmp_path):
    (tmp_path / "key").write_text("ab" * 32)
    s3 = place()[1]

    def storage(host, user):
        (home := tmp_path / host).mkdir(exist_ok=True)
        settings = f'store = "{s3}"\nendpoint = "{s3.endpoint}"\nkey = "file:../key"'
        (home / "config.toml").write_text(f"[snapshots]\n{settings}")
        return UserStorage(paths := Paths.under(home), ConfigSource(paths).current, tuple, user)

    return storage


def send_snapshot(storage):
    (folder := storage.images.folder(SPEC)).mkdir(parents=True)
    for name, data in PINNED.items():
        (folder / name).write_bytes(data)
    (folder / "firecracker").chmod(0o755)
    meta = formats.encode(formats.SnapshotMeta(SPEC, False, b""))
    fields = {"name": None, "files": {}, "parent": None, "created": time.time()}
    storage.replication.send(storage.mirror().save(kernel="k", meta=meta, **fields).id, "k")


def fetch(storage):
    (target := storage.paths.state / "fetched").mkdir(exist_ok=True)
    found = storage.replication.fetch("t1", target, storage.images.lookalikes)
    return found and {path.name: path for path in target.iterdir()}


def test_pins_arrive_whole_and_only_an_equal_local_file_stands_in(storage):
    send_snapshot(storage("a", "ada"))
    there = storage("b", "ada")
    (image := there.paths.images / "one").mkdir(parents=True)
    (image / "root.disk").write_bytes(PINNED["root.disk"])
    (image / "agent.disk").write_bytes(noise(100, seed=1))

    fetched = fetch(there)

    assert {name: path.read_bytes() for name, path in fetched.items()} == PINNED
    assert fetched["root.disk"].samefile(image / "root.disk")
    assert fetched["firecracker"].stat().st_mode & 0o100


def test_a_program_that_was_not_sealed_under_the_key_is_never_put_in_place(storage):
    send_snapshot(storage("a", "ada"))
    admin = storage("b", None)
    bucket = admin.bucket(admin.s3)
    [name] = [name for name, each in bucket.list("uploads").items() if 5000 < each.size < 9000]
    bucket.put(f"uploads/{name}", b"\0" + noise(8000, seed=1))
    there = storage("b", "ada")

    with pytest.raises(SpaceKernelsError, match="is damaged"):
        there.images.vmm_for(SPEC, there.config())
    assert list(there.images.folder(SPEC).parent.iterdir()) == []


def test_pins_stay_until_the_last_user_is_done_with_them(storage, monkeypatch):
    monkeypatch.setattr(replication, "_KEEP_PINS", 0)
    users = [storage("a", "ada"), storage("b", "bob")]
    for user in users:
        send_snapshot(user)
        Cleanup(user, lambda: 2**30).prune_bucket()
    admin = storage("c", None)

    for user, still_needed in zip(users, (True, False), strict=True):
        user.replication.end("k", AUTOMATIC)
        Cleanup(user, lambda: 2**30).prune_bucket()
        assert bool(admin.bucket(admin.s3).list("uploads")) == still_needed
        assert user.snapshots() == []
