"""Chooses the snapshots to delete. No I/O."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from space_kernels.snapshots.manifest import Summary

MINUTE, HOUR, DAY = 60, 3600, 86400

# From this age on, a kernel keeps one snapshot in each period of this length. Each length divides
# the next, so the snapshot that a longer period wants has survived the shorter ones.
THINNING = ((DAY, 6 * HOUR), (HOUR, HOUR), (10 * MINUTE, 10 * MINUTE))


@dataclass(frozen=True)
class Policy:
    """`keep` is in seconds, for each kernel not in `keep_by_kernel`. `quota` is in bytes."""

    keep: float
    quota: int | None = None
    keep_by_kernel: Mapping[str, float] = field(default_factory=dict)
    unthinned: Collection[str] = ()


def outdated(
    snapshots: Sequence[Summary], policy: Policy, now: float, protected: Collection[str]
) -> set[str]:
    kept_for = policy.keep_by_kernel
    expired = {s.id for s in snapshots if now - s.created > kept_for.get(s.kernel, policy.keep)}
    return (expired | (thinned(snapshots, now) - set(policy.unthinned))) - set(protected)


def thinned(snapshots: Iterable[Summary], now: float) -> set[str]:
    """The last snapshot of each period stays, and so does every named one."""
    doomed, taken = set(), set()
    for snapshot in sorted(snapshots, key=_by_age, reverse=True):
        length = next((length for age, length in THINNING if now - snapshot.created >= age), None)
        if length is not None and snapshot.name is None:
            period = (snapshot.kernel, length, snapshot.created // length)
            if period in taken:
                doomed.add(snapshot.id)
            taken.add(period)
    return doomed


def over_quota(
    snapshots: Iterable[Summary],
    needs: Mapping[str, Sequence[str]],
    sizes: Mapping[str, int],
    quota: int,
    protected: Collection[str],
) -> set[str]:
    """Evicts the oldest first, and named ones last. `needs` gives each id's distinct objects.

    A kernel's newest snapshot always stays: it may have become that kernel's only state since the
    caller drew up `protected`.
    """
    ordered = sorted(snapshots, key=_by_age)
    newest = {snapshot.kernel: snapshot.id for snapshot in ordered}
    safe = {*protected, *newest.values()}
    users = Counter(name for snapshot in ordered for name in needs[snapshot.id])
    total = sum(sizes[name] for name in users)
    doomed = set()
    for snapshot in sorted(ordered, key=lambda snapshot: snapshot.name is not None):
        if total > quota and snapshot.id not in safe:
            doomed.add(snapshot.id)
            users.subtract(needs[snapshot.id])
            total -= sum(sizes[name] for name in needs[snapshot.id] if not users[name])
    return doomed


def _by_age(snapshot: Summary) -> tuple[float, str]:
    return snapshot.created, snapshot.id
