"""A run's results as text."""

from typing import Any

from rounds import Figures


def _print_head(title: str, *columns: str) -> None:
    print(f"\n{title}\n{'':<30}" + "".join(f"{column:>10}" for column in columns))


def _print_line(label: str, *figures: float, rest: str = "") -> None:
    line = "".join(f"{figure:>10.4g}" for figure in figures)
    print(f"  {label:<28}{line}{rest}".rstrip(), flush=True)


def print_workload(title: str, figures: Figures) -> None:
    """The last columns of figures are embank's speed against the contender of that line."""
    ours = {
        name.replace("embank,", " ").rjust(10): one["ms"]
        for name, one in figures.items()
        if one["role"] == "embank"
    }
    columns = "median ms", "fastest", "slowest", "call p50", "call p99", "CPU ms"
    _print_head(title, *columns, *ours)
    for name, one in figures.items():
        spread = min(one["rounds_ms"]), max(one["rounds_ms"])
        times = one["ms"], *spread, one["p50_ms"], one["p99_ms"], one["cpu_ms"]
        speeds = "".join(f"{one['ms'] / ms:.2f}x".rjust(len(head)) for head, ms in ours.items())
        label = f"limit: {name}" if one["role"] == "limit" else name
        _print_line(label, *times, rest=f"{speeds}  {one['setting']}")


def print_disk(log_bytes: float, bytes_a_second: float) -> None:
    remark = f"  for a step's {log_bytes / 1e6:.3g} MB of log, at {bytes_a_second / 1e9:.3g} GB/s"
    _print_line("limit: the disk", log_bytes / bytes_a_second * 1e3, rest=remark)


def print_log(stores: dict[str, dict[str, Any]], disk_bytes_a_second: float) -> None:
    _print_head("step, mean ms over a long run", "with log", "without", "ratio", "steps")
    for name, one in stores.items():
        figures = one["ms"], one["plain_ms"], one["ms"] / one["plain_ms"]
        rest = f"{one['steps']:>10}  with {one['checkpoints']} automatic checkpoints"
        _print_line(name, *figures, rest=rest)
    print_disk(max(one["log_bytes"] for one in stores.values()), disk_bytes_a_second)


def print_clients(stores: dict[str, dict[str, Any]]) -> None:
    for name, one in stores.items():
        _print_head(f"{one['clients']} clients at once: {name}", "steps/s", "slowest", "fastest")
        for label, key in ("one alone", "alone"), ("all together", "together"):
            rounds = one[f"{key}_rounds"]
            _print_line(label, one[f"{key}_per_s"], min(rounds), max(rounds))
        print(
            f"  {one['small_pulls']:,} small pulls meanwhile:"
            f" p50 {one['small_p50_ms']:.3g} ms, p99 {one['small_p99_ms']:.3g} ms",
            flush=True,
        )


def print_alter(tables: dict[str, dict[str, float]]) -> None:
    _print_head("alter from SGD to Adam", "GB before", "GB after", "peak GB", "seconds")
    for name, one in tables.items():
        _print_line(name, *(one[key] / 1e9 for key in ("before", "after", "peak")), one["seconds"])


def print_targets(targets: list[dict[str, Any]]) -> None:
    print(f"\n{'targets':<74}{'goal':>8}{'measured':>10}")
    for one in targets:
        value = "" if one["value"] is None else f"{one['value']:.2f}"
        verdict = {True: "met", False: "MISSED", None: "not measured"}[one["met"]]
        if disk := one["disk"]:
            verdict += f"; allows {disk['allowed_ms']:.3g} ms, the disk takes {disk['ms']:.3g}"
            if disk["lifted_ms"]:
                verdict += f", which lifts it to {disk['lifted_ms']:.3g}"
            verdict += f"; took {disk['taken_ms']:.3g}"
        print(f"  {one['work']:<36}{one['what']:<36}{one['goal']:>8}{value:>10}  {verdict}")
