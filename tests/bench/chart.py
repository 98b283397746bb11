"""Draws the benchmarks' JSON as .cache/results/bench.png, and prints it as a Markdown table."""

import json

from matplotlib.figure import Figure

from tests.bench.measure import TARGETS, figures, verdict
from tests.support.cache import RESULTS

LANES = {"process": "Process", "qemu": "QEMU", "firecracker": "Firecracker"}
COLOURS = {"process": "#0072b2", "qemu": "#e69f00", "firecracker": "#009e73"}


def newest_rows():
    reports = [json.loads(path.read_text()) for path in RESULTS.glob("bench-*-*.json")]
    rows = {
        (list(TARGETS).index(row["name"]), list(LANES).index(report["lane"])): report | row
        for report in sorted(reports, key=lambda report: report["date"])
        for row in report["rows"]
        if "name" in row
    }
    return [rows[place] for place in sorted(rows)]


def table(rows):
    yield "| Work | Lane | Samples | Ours | Local | Ratio | Target | Outcome |"
    yield "| --- " * 8 + "|"
    for row in rows:
        sides = (figures(row, side) for side in ("ours", "baseline"))
        cells = (row["work"], LANES[row["lane"]], row["rounds"], *sides, row["ratio"])
        yield "| " + " | ".join(map(str, (*cells, row["target"] or "", verdict(row)))) + " |"


def draw(rows):
    figure = Figure(figsize=(11, 1.8 + 0.36 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        ratio, colour = row["ratio"], COLOURS[row["lane"]]
        p90 = row["ours"]["p90"] / row["baseline"]["median"]
        axes.plot([ratio, p90], [place, place], color=colour)
        axes.plot(ratio, place, "o", color=colour, label=LANES[row["lane"]])
        if row["target"]:
            axes.plot(row["target"], place, "|", color="black", markersize=14, label="Target")
        note = f"{ratio:.2g}  (n = {row['rounds']})"
        axes.text(1.01, place, note, va="center", transform=axes.get_yaxis_transform())
    axes.axvline(1, color="grey", linestyle=":")
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    axes.set_yticks(range(len(rows)), [row["work"].replace("`", "") for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.grid(axis="y", alpha=0.25)
    axes.set_xlabel("Ratio to a local ipykernel: the median, and a line to p90. Less is better.")
    legend = dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=4, frameon=False)
    machines = dict.fromkeys(f"{LANES[row['lane']]}: {row['machine']}" for row in rows)
    axes.set_title("\n".join(machines), loc="left", fontsize="small")
    figure.savefig(RESULTS / "bench.png", dpi=120)


if __name__ == "__main__":
    if not (found := newest_rows()):
        raise SystemExit(f"{RESULTS} holds no figures. Run: make bench")
    print(*table(found), sep="\n")
    if len({row["revision"] for row in found}) > 1:
        print("\nThese rows are from different revisions of the code.")
    draw(found)
