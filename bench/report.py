"""A run's results as text."""

from typing import Any

from contenders import EMBEDDED, TCP
from rounds import Figures


def print_workload(title: str, figures: Figures) -> None:
    """The last two columns of figures are embank's speed against the contender of that line."""
    ours = [figures[system.name]["ms"] for system in (EMBEDDED, TCP)]
    columns = "median ms", "fastest", "slowest", "call p50", "call p99", "CPU ms", "embedded", "TCP"
    print(f"\n{title}\n{'':<22}" + "".join(f"{column:>10}" for column in columns))
    for name, one in figures.items():
        spread = min(one["rounds_ms"]), max(one["rounds_ms"])
        times = one["ms"], *spread, one["p50_ms"], one["p99_ms"], one["cpu_ms"]
        line = "".join(f"{ms:>10.4g}" for ms in times)
        line += "".join(f"{one['ms'] / ms:>9.2f}x" for ms in ours)
        label = f"limit: {name}" if one["role"] == "limit" else name
        print(f"  {label:<20}{line}  {one['setting']}".rstrip(), flush=True)


def print_clients(figures: dict[str, Any]) -> None:
    print(f"\n{figures['clients']} clients at once")
    print(f"{'':<22}{'steps/s':>10}{'slowest':>10}{'fastest':>10}")
    for label, key in ("one alone", "alone"), ("all together", "together"):
        rounds = figures[f"{key}_rounds"]
        rates = figures[f"{key}_per_s"], min(rounds), max(rounds)
        print(f"  {label:<20}" + "".join(f"{rate:>10.4g}" for rate in rates))
    print(
        f"  {figures['small_pulls']:,} small pulls meanwhile:"
        f" p50 {figures['small_p50_ms']:.3g} ms, p99 {figures['small_p99_ms']:.3g} ms",
        flush=True,
    )


def print_alter(tables: dict[str, dict[str, float]]) -> None:
    columns = "GB before", "GB after", "peak GB", "seconds"
    print(f"\nalter from SGD to Adam\n{'':<22}" + "".join(f"{column:>10}" for column in columns))
    for name, one in tables.items():
        figures = *(one[key] / 1e9 for key in ("before", "after", "peak")), one["seconds"]
        print(f"  {name:<20}" + "".join(f"{figure:>10.3g}" for figure in figures), flush=True)


def print_targets(targets: list[dict[str, Any]]) -> None:
    print(f"\n{'targets':<72}{'goal':>8}{'measured':>10}")
    for one in targets:
        value = "" if one["value"] is None else f"{one['value']:.2f}"
        verdict = {True: "met", False: "MISSED", None: "not measured"}[one["met"]]
        print(f"  {one['work']:<31}{one['what']:<39}{one['goal']:>8}{value:>10}  {verdict}")
