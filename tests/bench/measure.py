"""Times our side and a baseline in turns, so that both meet the same noise."""

import os
import statistics

# For work that takes minutes under two layers of emulation.
FEW_ROUNDS = 1 if os.environ.get("SPACE_TEST_HOST") else 3


def summary(samples):
    milliseconds = sorted(1000 * sample for sample in samples)
    p90 = milliseconds[max(0, round(0.9 * len(milliseconds)) - 1)]
    return {"median_ms": round(statistics.median(milliseconds), 1), "p90_ms": round(p90, 1)}


def compare(work, ours, baseline, rounds, against="local ipykernel", warm_up=0):
    """Each function returns seconds. The `warm_up` rounds are thrown away."""
    pairs = [(ours(), baseline()) for _ in range(rounds + warm_up)][warm_up:]
    mine, theirs = map(summary, zip(*pairs, strict=True))
    ratio = round(mine["median_ms"] / theirs["median_ms"], 3)
    return {
        "work": work,
        "against": against,
        "rounds": rounds,
        "ours": mine,
        "baseline": theirs,
        "ratio": ratio,
    }


def as_line(row):
    if "ratio" not in row:
        return ", ".join(
            f"{value}" if key == "work" else f"{key} {value}" for key, value in row.items()
        )
    ours, baseline = (
        f"{row[side]['median_ms']} ms (p90 {row[side]['p90_ms']})" for side in ("ours", "baseline")
    )
    return f"{row['work']}: {ours}; {row['against']}: {baseline}; ratio {row['ratio']}"
