"""Draws the benchmarks' figures: ``python -m benchmarks.plot [results.json [picture.png]]``."""

import argparse
import sys
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.figures import FOLDER, load

PICTURE = Path(__file__).resolve().parents[1] / "docs" / "images" / "performance.png"
PLAIN, OURS, TARGET = "#a8b0b9", "#1f6fb2", "#c0392b"
TITLES = {
    "chain": "Step of a chain, Redis",
    "chord": "Step of a chord, Redis",
    "slow-chain": "Step of 60 ms, Redis",
    "lone-task": "Lone task, Redis",
    "watched-chain": "With a router and a receiver",
    "long-chain": "Step of a long chain, Redis",
    "stop": "Stop against an exception",
    "chain-postgres": "Step of a chain, PostgreSQL",
    "chord-postgres": "Step of a chord, PostgreSQL",
}


def draw(results):
    panels = [panel for name, panel in _PANELS if name & results.keys()]
    picture = Figure(figsize=(5.5 * len(panels), 3.8), layout="constrained")
    for axes, panel in zip(picture.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        panel(axes, results)
        axes.invert_yaxis()
        axes.margins(x=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    handles, labels = picture.axes[0].get_legend_handles_labels()
    picture.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False)
    return picture


def _judged(entry):
    return [figure for figure in entry["figures"] if figure["met"] is not None]


def _cost(axes, results):
    rows = {title: _judged(results[name])[0] for name, title in TITLES.items() if name in results}
    places, figures = range(len(rows)), rows.values()
    plain = axes.barh([y - 0.2 for y in places], 1, 0.38, color=PLAIN, label="plain Celery")
    ratios = [figure["ratio"] for figure in figures]
    ours = axes.barh([y + 0.2 for y in places], ratios, 0.38, color=OURS, label="failwell")
    for bars, side, color in ((plain, "plain", "black"), (ours, "failwell", "white")):
        times = [f"{figure[side]:.2f} ms" for figure in figures]
        axes.bar_label(bars, times, label_type="center", color=color, fontsize=8)
    _targets(axes, [figure["ratio_at_most"] for figure in figures])
    axes.set_yticks(places, rows)
    axes.set_title("CPU of worker and servers")
    axes.set_xlabel("times plain Celery")


def _growth(axes, results):
    figures = _judged(results["wide-chord"])
    places = range(len(figures))
    bars = axes.barh(
        places, [one["failwell"] for one in figures], 0.5, color=OURS, label="failwell"
    )
    axes.bar_label(bars, fmt="%.2f", label_type="center", color="white", fontsize=8)
    _targets(axes, [one["at_most"] for one in figures])
    axes.set_yticks(places, [one["label"].partition(",")[0] for one in figures])
    axes.set_title("CPU per member of a wide chord")
    axes.set_xlabel("times that of a narrow chord")


def _targets(axes, limits):
    places = range(len(limits))
    low, high = [y - 0.42 for y in places], [y + 0.42 for y in places]
    axes.vlines(limits, low, high, color=TARGET, label="target")


_PANELS = [(set(TITLES), _cost), ({"wide-chord"}, _growth)]


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=FOLDER / "results.json")
    parser.add_argument("picture", nargs="?", type=Path, default=PICTURE)
    options = parser.parse_args(argv)
    results = load(options.results)
    if not any(names & results.keys() for names, _ in _PANELS):
        parser.error(f"{options.results} has nothing to draw: run the benchmarks first")
    options.picture.parent.mkdir(parents=True, exist_ok=True)
    draw(results).savefig(options.picture, dpi=130)
    print(f"Drew {options.picture}")


if __name__ == "__main__":
    sys.exit(main())
