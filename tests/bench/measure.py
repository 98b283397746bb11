"""Times our side and a baseline in turns, so that both meet the same noise."""

import math
import statistics
from dataclasses import dataclass

FEW_ROUNDS = 5  # for the short run, and for rows with no target
# The short run: the lanes in which it takes each row. Under emulation it must end within an hour.
SHORT = {
    "hit": ("process", "qemu", "firecracker"),
    "miss": ("qemu", "firecracker"),
    "ten": ("firecracker",),
    "restart": ("qemu", "firecracker"),
    "resume": ("firecracker",),
    "undo": ("firecracker",),
    "stored": ("qemu", "firecracker"),
    "round-trip": ("process",),
}
# The most that each row's ratio to its baseline should be, by lane.
TARGETS = {
    "hit": {"process": 0.06, "firecracker": 0.07, "qemu": 0.25},
    "idle": {"firecracker": 0.07, "qemu": 0.25},
    "miss": {"firecracker": 0.40, "qemu": 1.2},
    "plot": {"firecracker": 0.20},
    "restart": {"firecracker": 0.3, "qemu": 0.3},
    "ten": {"firecracker": 0.4},
    "nbclient": {"process": 0.15},
    "round-trip": {"process": 1.3},
    "large-output": {"process": 1.5},
    "many-messages": {"process": 1.5},
    "read-first": {"firecracker": 3, "qemu": 3},
    "read-again": {"firecracker": 1.2, "qemu": 1.2},
    "small-files": {"firecracker": 15, "qemu": 8},
    "memory": {"firecracker": 0.5},
    "fork": {"firecracker": 0.5},
    "resume": {"firecracker": 0.5},
    "resume-size": {"firecracker": 1.5},
    "disk": {"firecracker": 1.5, "qemu": 1.5},
    "freed": {"firecracker": 0.2, "qemu": 0.2},
    "undo": {"firecracker": 0.5},
    "undo-cells": {"firecracker": 1.1},
    "undo-run-all": {"firecracker": 1.1},
    "exec": {"firecracker": 1.5, "qemu": 1.5},
    "upload": {"firecracker": 1, "qemu": 1},
    "rollback": {"firecracker": 1.3, "qemu": 1.3},
}
WIDEST_SPREAD = 1.5
LOCAL_KERNEL = "local ipykernel"
_SCALES = {"ms": 1000, "MiB": 2**-20}


@dataclass(frozen=True)
class Plan:
    lane: str
    rounds: dict[str, int]  # of each row that is wanted
    idle_seconds: float

    def row(self, name, work, ours, baseline, **options):
        target = TARGETS.get(name, {}).get(self.lane)
        return {"name": name, "target": target, **compared(work, ours, baseline, **options)}


def in_turns(rounds, *sides, warm_up=1):
    """The samples of each side. A warm-up compiles bytecode and fills the page cache."""
    turns = [[side() for side in sides] for _ in range(warm_up + rounds)]
    return list(zip(*turns[warm_up:], strict=True))


def summary(samples, unit="ms"):
    values = [round(_SCALES[unit] * sample, 2) for sample in samples]
    p90 = sorted(values)[math.ceil(0.9 * len(values)) - 1]
    return {"median": round(statistics.median(values), 2), "p90": p90, "samples": values}


def compared(work, ours, baseline, against=LOCAL_KERNEL, unit="ms"):
    """The samples are in seconds, or in bytes."""
    return {
        "work": work,
        "against": against,
        "unit": unit,
        "rounds": len(ours),
        "ours": summary(ours, unit),
        "baseline": summary(baseline, unit),
        "ratio": round(statistics.median(ours) / statistics.median(baseline), 3),
    }


def compare(work, ours, baseline, rounds, against):
    """Each function returns seconds."""
    return compared(work, *in_turns(rounds, ours, baseline, warm_up=0), against)


def verdict(row):
    if not row.get("target"):
        return ""
    faults = {
        "missed": row["ratio"] > row["target"],
        "p90 too high": row["ours"]["p90"] > WIDEST_SPREAD * row["ours"]["median"],
        "too few samples": row["rounds"] < FEW_ROUNDS,
    }
    return ", ".join(fault for fault, found in faults.items() if found) or "met"


def figures(row, side):
    return "{median:,.1f} {} (p90 {p90:,.1f})".format(row["unit"], **row[side])


def as_line(row):
    if "ratio" not in row:
        return ", ".join(
            f"{value}" if key == "work" else f"{key} {value}" for key, value in row.items()
        )
    sides = f"{figures(row, 'ours')}; {row['against']}: {figures(row, 'baseline')}"
    target = f"; target {row['target']}: {verdict(row)}" if row.get("target") else ""
    return f"{row['work']}: {sides}; ratio {row['ratio']}{target}"
