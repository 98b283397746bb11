"""Leases in a real bucket."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest

from space_kernels.errors import NotFound
from space_kernels.leases import registry
from space_kernels.leases.claim import Move
from space_kernels.leases.lease import Holder, Lease, Phase
from space_kernels.leases.registry import Registry
from space_kernels.snapshots import keys
from space_kernels.snapshots.bucket import Bucket, Outage
from space_kernels.snapshots.mirror import Mirror
from space_kernels.snapshots.objects import Folder


@dataclasses.dataclass
class Clock:
    time: float = 0.0

    def monotonic(self):
        return self.time


class Site:
    def __init__(self, home, gate, s3):
        (home.parent / "key").write_text("ab" * 32)
        self.gate, self.bucket, self.adopted = gate, Bucket(s3), []
        store = Mirror(home / "store", keys.open_key("file:key", home.parent), self.bucket)
        claims = Registry(self.bucket, store.remote)
        self.holder = Holder(home.name, home.name, 60, claims, Folder(home))
        self.restart()

    def restart(self, life=1.0):
        self.lease = Lease(self.holder, "kernel", life)
        return self.lease

    def publish(self, record=b"first"):
        self.lease.begin(record)
        self.lease.renew()

    def take(self, has_asked=False):
        def adopt(claim):
            self.adopted.append(claim.record)

        return self.lease.try_to_take(adopt, has_asked=has_asked)

    def lose_next_answer(self, monkeypatch):
        def swap(*arguments):
            monkeypatch.setattr(self.bucket, "swap", real)
            real(*arguments)
            raise Outage("No answer.", "Try again.")

        real = self.bucket.swap
        monkeypatch.setattr(self.bucket, "swap", swap)


@pytest.fixture
def site(place, tmp_path):
    return lambda name: Site(tmp_path / name, *place())


@pytest.fixture
def a(site):
    first = site("a")
    first.publish()
    return first


@pytest.fixture
def b(site):
    return site("b")


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(registry, "time", clock := Clock())
    return clock


def test_a_lease_is_taken_only_after_the_taker_has_seen_it_stand_still_for_its_length(a, b, clock):
    clock.time = 1e9  # how old the claim looks makes no difference
    assert b.take() is Move.ASK
    clock.time += 59
    a.lease.renew()
    assert b.take() is Move.WAIT
    clock.time += 59
    assert b.take() is Move.WAIT
    clock.time += 1
    assert (b.take(), b.adopted) == (Move.TAKE, [b"first"])

    a.lease.renew(record=b"too late")
    assert (a.lease.phase, a.lease.claim.host, a.lease.claim.record) == (Phase.LOST, "b", b"first")


def test_after_an_outage_of_the_store_the_holder_gets_its_time_afresh(a, b, clock):
    b.take()
    b.gate.cut()
    with pytest.raises(Outage):
        b.take()
    clock.time += 3600
    b.gate.mend()

    assert b.take() is Move.WAIT
    a.lease.renew()
    assert a.lease.phase is Phase.HELD


def test_of_many_hosts_that_want_a_released_kernel_one_gets_it(a, site):
    a.lease.release(b"last")
    others = [site(f"host-{number}") for number in range(6)]

    with ThreadPoolExecutor(len(others)) as pool:
        moves = list(pool.map(Site.take, others))

    assert moves.count(Move.TAKE) == 1
    assert [each.adopted for each in others if each.lease.is_ours] == [[b"last"]]


def test_the_holder_hears_who_asks_and_the_asker_its_refusal(a, b):
    b.take()
    a.lease.renew()
    assert a.lease.claim.asked
    a.lease.renew(asked=False, refusal="No.")

    assert (b.take(has_asked=True), b.lease.claim.refusal) == (Move.GIVE_UP, "No.")
    assert b.take() is Move.ASK


def test_a_restarted_daemon_regains_only_the_same_lease(a, b, clock):
    a.restart().renew()
    assert a.lease.phase is Phase.HELD

    b.take()
    clock.time += 60
    b.take()
    b.lease.release(b"newer")
    a.restart().renew()
    assert a.lease.phase is Phase.LOST
    a.lease.accept_loss()
    assert (a.take(), a.adopted) == (Move.TAKE, [b"newer"])


def test_a_lost_answer_neither_extends_a_lease_nor_loses_it(a, monkeypatch):
    before = a.lease.renewed
    a.lose_next_answer(monkeypatch)
    with pytest.raises(Outage):
        a.lease.renew()
    assert a.lease.renewed == before

    a.lease.renew()
    assert (a.lease.phase, a.lease.renewed > before) == (Phase.HELD, True)


def test_a_release_that_got_no_answer_leaves_no_time_to_run(a, monkeypatch):
    a.lose_next_answer(monkeypatch)
    with pytest.raises(Outage):
        a.lease.release(b"last")
    assert a.lease.renewed == float("-inf")

    a.lease.renew()
    assert a.lease.phase is Phase.AWAY


def test_a_kernel_with_an_id_that_another_host_holds_is_lost_at_once(a, b):
    b.restart(life=2.0)
    b.publish(b"second")

    assert b.lease.phase is Phase.LOST
    assert [claim.record for claim in a.holder.registry.all()] == [b"first"]


def test_only_the_last_host_to_hold_a_kernel_can_end_it_and_none_brings_it_back(a, b):
    a.lease.release(b"last")
    b.take()

    assert not a.lease.end()
    assert b.lease.end()
    assert a.holder.registry.all() == []
    with pytest.raises(NotFound, match="stopped on another host"):
        a.take()
