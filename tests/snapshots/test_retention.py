import itertools

from space_kernels.snapshots import retention
from space_kernels.snapshots.retention import DAY, HOUR, MINUTE, Policy
from space_kernels.snapshots.store import Summary
from tests.snapshots.support import MIB, noise

WEEK = Policy(keep=7 * DAY)


def snapshot(id, created, kernel="k", name=None):
    return Summary(id, kernel, name, created, stored=0)


def test_rolling_snapshots_cover_the_week_more_thinly_with_age():
    kept = []
    for now in range(0, 9 * DAY, 2 * MINUTE):
        kept.append(snapshot(str(now), now))
        doomed = retention.outdated(kept, WEEK, now, protected=())
        kept = [each for each in kept if each.id not in doomed]
    ages = [now - each.created for each in reversed(kept)]

    assert len(ages) < 70
    assert ages[:5] == [minutes * MINUTE for minutes in (0, 2, 4, 6, 8)]
    assert 7 * DAY - 6 * HOUR <= ages[-1] <= 7 * DAY
    for newer, older in itertools.pairwise(ages):
        assert older - newer <= (10 * MINUTE if older < HOUR else HOUR if older < DAY else 6 * HOUR)


def test_thinning_spares_named_and_protected_snapshots_and_each_kernels_last():
    snapshots = [
        snapshot("thinned", 1),
        snapshot("named", 2, name="baseline"),
        snapshot("protected", 3),
        snapshot("other kernel", 4, kernel="other"),
        snapshot("last", 5),
    ]

    assert retention.outdated(snapshots, WEEK, 2 * DAY, {"protected"}) == {"thinned"}


def test_only_protected_snapshots_outlive_their_kernels_keep():
    snapshots = [
        snapshot("plain", 0),
        snapshot("named", 0, name="baseline"),
        snapshot("suspended", 0, kernel="asleep"),
        snapshot("patient", 0, kernel="patient"),
    ]
    policy = Policy(keep=DAY, keep_by_kernel={"patient": 3 * DAY})

    assert retention.outdated(snapshots, policy, 2 * DAY, {"suspended"}) == {"plain", "named"}


def test_the_quota_evicts_the_oldest_first_and_counts_shared_chunks_once():
    snapshots = [snapshot("named", 0, name="baseline")]
    snapshots += [snapshot(id, at) for at, id in enumerate(["held", "old", "recent", "newest"], 1)]
    needs = {each.id: ["shared", each.id] for each in snapshots}
    sizes = {"shared": 100} | {each.id: 10 for each in snapshots}

    def evicted(quota):
        return retention.over_quota(snapshots, needs, sizes, quota, {"held"})

    assert evicted(150) == set()
    assert evicted(149) == {"old"}
    assert evicted(130) == {"old", "recent"}
    assert evicted(0) == {"old", "recent", "named"}


def test_one_call_brings_the_store_under_its_policy(rig):
    suspended = rig.whole(noise(MIB), kernel="asleep", created=0)
    expired = rig.whole(noise(MIB, 1), created=0)
    evicted, *kept = (rig.whole(noise(MIB, n), created=8 * DAY + n) for n in (2, 3, 4))
    policy = Policy(keep=7 * DAY, quota=int(3.5 * MIB))

    deleted = rig.store.prune(policy, now=8 * DAY + 5, protected={suspended.id})

    assert set(deleted) == {expired.id, evicted.id}
    assert rig.store.list() == [suspended, *kept]
    assert rig.store.usage() <= policy.quota
    assert rig.read(suspended) == noise(MIB)
