"""Hosts' stores in front of one real bucket."""

import dataclasses
import re
import time

import pytest

from space_kernels import SpaceKernelsError
from space_kernels.egress.secret_store import SecretStore
from space_kernels.snapshots import keys, remote
from space_kernels.snapshots.bucket import Bucket, Outage
from space_kernels.snapshots.catalog import NoSuchSnapshot
from space_kernels.snapshots.ledger import Terms
from space_kernels.snapshots.mirror import Mirror
from space_kernels.snapshots.retention import DAY
from tests.snapshots.support import MIB, Rig, noise


class Site(Rig):
    def __init__(self, home, gate, s3):
        home.mkdir()
        (home / "key").write_text("ab" * 32)
        self.home, self.folder, self.gate, self.bucket = home, home / "store", gate, Bucket(s3)
        self.store = Mirror(self.folder, self.key(), self.bucket)

    def key(self, name="key"):
        return keys.open_key(f"file:{name}", self.home)

    def share(self, data, holder=None, **fields):
        summary = self.whole(data, **{"created": time.time()} | fields)
        self.send(summary, holder)
        return summary

    def send(self, summary, holder=None):
        self.store.send(summary.id, lambda: Terms(DAY, "template"), holder)

    def prune(self, *, quota=None, days=0.0):
        self.store.remote().prune(quota, time.time() + days * DAY)

    def secrets(self):
        return SecretStore(self.folder, self.key(), self.bucket)

    def uploaded(self):
        return self.bucket.list("uploads")


@pytest.fixture
def a(place, tmp_path):
    return Site(tmp_path / "a", *place())


@pytest.fixture
def b(place, tmp_path):
    return Site(tmp_path / "b", *place())


def once_before(monkeypatch, method, action):
    real = getattr(remote.Remote, method)

    def first(*arguments):
        monkeypatch.setattr(remote.Remote, method, real)
        action()
        return real(*arguments)

    monkeypatch.setattr(remote.Remote, method, first)


def test_a_snapshot_travels_sealed_and_each_chunk_only_once(a, b):
    data = b"readable" * 512 + noise(3 * MIB - 4096)
    first = a.share(data, kernel="my-kernel")

    assert b.store.everywhere() == [first]
    assert b.read(first) == data
    before = b.gate.carried
    second = b.diff(first, len(data), {300: b"x" * 4096}, created=time.time())
    b.send(second)
    assert b.gate.carried - before < MIB / 10
    assert a.read(second) == b.read(second)
    for name in ("ledger", *(f"uploads/{each}" for each in a.uploaded())):
        assert not re.search(b"readable|my-kernel", a.bucket.get(name).data)


def test_hosts_that_begin_at_once_agree_on_one_data_key(a, b, monkeypatch):
    real = a.bucket.swap
    monkeypatch.setattr(a.bucket, "swap", lambda *given: b.store.sealer() and real(*given))

    assert a.store.sealer().chunk_id(b"x") == b.store.sealer().chunk_id(b"x")


def test_an_upload_that_an_outage_cuts_short_goes_on_from_where_it_was(a, b):
    a.store.sealer()
    a.gate.cut()
    summary = a.whole(data := noise(24 * MIB))
    a.gate.mend()
    a.gate.after(20 * MIB, a.gate.cut)
    with pytest.raises(Outage, match="cannot be reached"):
        a.send(summary)
    assert a.store.everywhere() == a.store.unsent() == [summary]
    assert b.store.everywhere() == []

    b.prune()
    a.gate.mend()
    before = a.gate.carried
    a.send(summary)

    assert a.gate.carried - before < 16 * MIB
    assert (b.read(summary), a.store.unsent()) == (data, [])


def test_a_clean_up_that_takes_the_chunks_an_upload_counts_on_makes_it_send_them(a, b, monkeypatch):
    old = a.share(data := noise(2 * MIB), created=time.time() - 0.9 * DAY)
    once_before(monkeypatch, "_admit", lambda: b.prune(days=0.5))

    new = a.share(data)

    assert b.store.everywhere() == [new]
    assert b.read(new) == data
    with pytest.raises(NoSuchSnapshot):
        b.read(old)


def test_an_upload_that_was_taken_for_abandoned_starts_again(a, b, monkeypatch):
    once_before(monkeypatch, "_admit", lambda: b.prune(days=2))

    summary = a.share(data := noise(2 * MIB))

    assert b.read(summary) == data


def test_a_clean_up_that_stalls_before_it_deletes_harms_no_later_upload(a, b, monkeypatch):
    a.share(data := noise(2 * MIB))
    later, delete = [], b.bucket.delete
    monkeypatch.setattr(b.bucket, "delete", later.extend)
    b.prune(days=2)
    again = a.share(data)

    delete(later)

    assert later
    assert b.read(again) == data


def test_retention_frees_the_bucket_but_spares_what_a_kernel_holds(a, b):
    held = a.share(noise(MIB, 1), holder="k", kernel="k", created=time.time() - 3)
    a.share(noise(MIB, 2), kernel="k", created=time.time() - 2)
    newest = a.share(noise(MIB, 3), kernel="k")

    b.prune(quota=MIB)
    assert a.store.everywhere() == [held, newest]
    b.prune(days=2)
    assert a.store.everywhere() == [held]
    assert len(a.uploaded()) == 2

    a.store.follow_deletions(())
    assert (a.store.list(), a.store.unsent()) == ([held], [])


def test_a_hold_that_was_renewed_survives_a_late_release(a, b):
    summary = a.share(noise(4096), holder="k")
    seen = a.store.remote().ledger().holds("k")
    b.send(summary, "k")

    a.store.remote().change(lambda ledger: ledger.let_go("k", seen))

    assert a.store.remote().ledger().held() == {summary.id}


def test_a_chunk_that_was_swapped_in_the_bucket_is_refused(a, b):
    summary = a.share(noise(2 * MIB))
    one, other = (f"uploads/{name}" for name in a.uploaded() if "index" not in name)
    a.bucket.put(one, a.bucket.get(other).data)

    with pytest.raises(SpaceKernelsError, match=f"{one} is damaged"):
        b.read(summary)
    assert b.store.list() == []


def test_an_emptied_bucket_is_not_taken_for_a_store_whose_snapshots_were_deleted(a, b):
    summary = a.share(noise(4096))
    a.bucket.delete(["ledger", "keyring.json"])

    for started_afresh in (lambda: None, b.store.sealer):
        started_afresh()
        with pytest.raises(SpaceKernelsError, match="not the one that this host has used"):
            a.store.follow_deletions(())
    assert a.store.list() == [summary]


def test_a_key_rotated_on_one_host_opens_the_store_on_another(a, b):
    summary = a.share(data := noise(4096))
    b.store.sealer()
    for site in (a, b):
        (site.home / "next").write_text("cd" * 32)

    a.store.rotate(a.key("next"))
    b.store = Mirror(b.folder, b.key("next"), b.bucket)

    assert b.read(summary) == data


def test_secrets_follow_the_user_and_outlast_an_outage(a, b):
    a.secrets().set("TOKEN", "one")
    assert (b.secrets().names(), b.secrets().get("TOKEN")) == (["TOKEN"], b"one")

    a.secrets().set("TOKEN", "two")
    assert b.secrets().get("TOKEN") == b"two"
    b.gate.cut()
    assert b.secrets().get("TOKEN") == b"two"
    with pytest.raises(Outage):
        b.secrets().set("TOKEN", "three")

    b.gate.mend()
    a.secrets().remove("TOKEN")
    with pytest.raises(SpaceKernelsError, match="not set"):
        b.secrets().get("TOKEN")


@pytest.mark.parametrize("ignored", ["create", "update"])
def test_a_server_that_ignores_conditions_is_refused(a, monkeypatch, ignored):
    from obstore.store import S3Store

    def put(store, path, data, mode):
        kind = "create" if mode == "create" else "update"
        return real(store, path, data, mode="overwrite" if kind == ignored else mode)

    real = S3Store.put
    monkeypatch.setattr(S3Store, "put", put)

    with pytest.raises(SpaceKernelsError, match="does not enforce conditional writes"):
        a.whole(b"x")
    assert a.bucket.get("keyring.json") is None


@pytest.mark.parametrize(
    ("secret", "bucket", "cause"),
    [
        ("", "kernels", "has no credentials"),
        ("wrong", "kernels", "refused the daemon's credentials"),
        (None, "misspelt", "There is no bucket misspelt"),
    ],
)
def test_a_wrong_setting_is_named(place, monkeypatch, secret, bucket, cause):
    gate, s3 = place()
    if secret is not None:
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)

    with pytest.raises(SpaceKernelsError, match=cause):
        Bucket(dataclasses.replace(s3, bucket=bucket)).get("keyring.json")
    assert (gate.carried == 0) == (secret == "")
