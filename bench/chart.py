"""Draws the chart of the README from the results that `run.py --json` wrote."""

import argparse
import json
from pathlib import Path
from typing import Any

from embank._bench.workloads import LARGE_LOOKUP, SMALL_LOOKUP, STEP

COLOURS = {"embank": "#1f6fd0", "peer": "#8c939d", "limit": "#dfe2e6"}
TITLES = {
    STEP.title: "Training step, 26 tables",
    LARGE_LOOKUP.title: "Lookup of 16,384 ids",
    SMALL_LOOKUP.title: "Lookup of 16 ids",
}
LONGEST_BAR = 2.0  # As a multiple of the next bar. A longer one would flatten all the others.


def _time(ms: float) -> str:
    return f"{ms * 1e3:.3g} µs" if ms < 0.9995 else f"{ms:.3g} ms" if ms < 999 else f"{ms:.0f} ms"


def _draw_panel(axes: Any, figures: dict[str, dict[str, Any]]) -> None:
    ranked = sorted(figures.items(), key=lambda item: item[1]["ms"])
    times = [one["ms"] for _, one in ranked]
    longest = min(times[-1], LONGEST_BAR * times[-2]) if len(times) > 3 else times[-1]
    for place, (_, one) in enumerate(ranked):
        length = min(one["ms"], longest)
        axes.barh(place, length, height=0.68, color=COLOURS[one["role"]])
        if length < one["ms"]:
            axes.plot([0.88 * length, 0.92 * length], [place + 0.4, place - 0.4], "w", lw=4)
        weight = "bold" if one["role"] == "embank" else "normal"
        axes.text(length + 0.02 * longest, place, _time(one["ms"]), va="center", weight=weight)
    labels = [f"limit: {name}" if one["role"] == "limit" else name for name, one in ranked]
    axes.set_yticks(range(len(ranked)), labels)
    axes.set(xlim=(0, 1.35 * longest), xticks=[])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    titles = [title for title in TITLES if title in results["workloads"]]
    if not titles:
        raise ValueError("the chart needs the results of step or lookup")
    groups = [
        [
            {k: v for k, v in results["workloads"][title].items() if v["networked"] == networked}
            for title in titles
        ]
        for networked in (False, True)
    ]
    heights = [max(map(len, group)) for group in groups]
    figure = Figure((4 * len(titles), 1.5 + 0.36 * sum(heights)), dpi=130, layout="constrained")
    grid = figure.subplots(2, len(titles), squeeze=False, height_ratios=heights)
    for line, group, height, where in zip(
        grid, groups, heights, ("In process", "Over loopback"), strict=True
    ):
        for axes, figures in zip(line, group, strict=True):
            _draw_panel(axes, figures)
            axes.set_ylim(height - 0.4, -0.6)
        line[0].set_ylabel(where, weight="bold", size=11)
    for axes, title in zip(grid[0], titles, strict=True):
        axes.set_title(TITLES[title], loc="left", weight="bold")
    figure.align_ylabels()
    note = "Median time; shorter is faster. Each panel has its own scale."
    figure.supxlabel(f"{note}\n{results['machine']}", size=9, color="#555555")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON file")
    parser.add_argument("chart", type=Path, help="a .png or .svg file")
    arguments = parser.parse_args()
    try:
        draw(json.loads(arguments.results.read_text()), arguments.chart)
    except (ImportError, OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
