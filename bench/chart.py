"""Draws the chart of the README from the results that `run.py --json` wrote."""

import argparse
import json
from pathlib import Path
from typing import Any

from contenders import HOST_LOG
from embank._bench.workloads import LARGE_LOOKUP, SMALL_LOOKUP, STEP
from sections import SHAPES

COLOURS = {"embank": "#1f6fd0", "peer": "#8c939d", "limit": "#dfe2e6"}
SECTIONS = "large", "bags", "small", "step", "lookup"
LINES = {
    "A PyTorch model's tables: forward, backward and optimizer step": {
        SHAPES["large"].title: "26 tables, dim 64, batch 4,096",
        SHAPES["bags"].title: "8 tables, dim 64, 1,024 bags of 20",
        SHAPES["small"].title: "26 tables, dim 16, batch 256",
    },
    "Calls on a store in memory": {
        STEP.title: "Pull and push, 26 tables, batch 4,096",
        LARGE_LOOKUP.title: "Lookup of 16,384 ids",
        SMALL_LOOKUP.title: "Lookup of 16 ids",
    },
}
HEADLINE = HOST_LOG.name  # What a user of `embank serve --data` gets.
LONGEST_BAR = 2.0  # As a multiple of the next bar. A longer one would flatten all the others.


def _time(ms: float) -> str:
    return f"{ms * 1e3:.3g} µs" if ms < 0.9995 else f"{ms:.3g} ms" if ms < 999 else f"{ms:.0f} ms"


def _draw_panel(axes: Any, figures: dict[str, dict[str, Any]]) -> None:
    ranked = sorted(figures.items(), key=lambda item: (item[0] != HEADLINE, item[1]["ms"]))
    times = sorted(one["ms"] for one in figures.values())
    longest = min(times[-1], LONGEST_BAR * times[-2]) if len(times) > 5 else times[-1]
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

    workloads = results["workloads"]
    lines = {
        heading: found
        for heading, panels in LINES.items()
        if (found := {panels[title]: workloads[title] for title in panels if title in workloads})
    }
    if not lines:
        raise ValueError(f"the chart needs the results of one of {', '.join(SECTIONS)}")
    bars = [max(map(len, panels.values())) for panels in lines.values()]
    heights = [0.8 + 0.3 * count for count in bars]
    width = max(7, 4.4 * max(map(len, lines.values())))
    figure = Figure((width, 0.5 + sum(heights)), dpi=130, layout="constrained")
    parts = figure.subfigures(len(lines), squeeze=False, height_ratios=heights)[:, 0]
    for part, (heading, panels), count in zip(parts, lines.items(), bars, strict=True):
        part.suptitle(heading, x=0.005, ha="left", weight="bold", size=13)
        grid = part.subplots(1, len(panels), squeeze=False)[0]
        for axes, (title, figures) in zip(grid, panels.items(), strict=True):
            _draw_panel(axes, figures)
            axes.set_ylim(count - 0.4, -0.6)
            axes.set_title(title, loc="left", size=10.5)
    note = "Median time; shorter is faster. Each panel has its own scale."
    note += ' "log" is a node with a data directory, which logs every step.'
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
