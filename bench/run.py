"""Measures embank beside its peers and the limits. docs/performance.md has the method."""

import argparse
import importlib.util
import json
import os
import platform
import re
import signal
import sys
import time
from pathlib import Path
from typing import Any

import alter
import chart
import clients
import disk
import logged
import report
import targets
from contenders import OTHERS
from embank._bench.workloads import STEP
from embank._terminal import STOP_SIGNALS
from processes import BenchError
from sections import LAYER_VARIANTS, SHAPES, STEP_VARIANTS, Plan

GROUPS = {
    "layers": list(SHAPES),
    "targets": [*SHAPES, "log", "step", "lookup", "nodes", "clients"],
    "variants": [*LAYER_VARIANTS, *STEP_VARIANTS],
}
SECTIONS = [*GROUPS["targets"], "log-tcp", "servers", "alter", "scale", *GROUPS["variants"]]
# The user's token and authorities are for other nodes than those that start here.
CREDENTIALS = "EMBANK_TOKEN", "EMBANK_TOKEN_FILE", "EMBANK_CA_FILE"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--only",
        nargs="+",
        choices=[*SECTIONS, *GROUPS],
        default=SECTIONS,
        metavar="SECTION",
        help=f"of {', '.join(SECTIONS)}; layers stands for the first five, targets for those up to"
        " clients, and variants for those after scale; default: all",
    )
    add(
        "--peers",
        nargs="*",
        choices=list(OTHERS),
        default=list(OTHERS),
        metavar="NAME",
        help=f"of {', '.join(OTHERS)}, or none; the last three are the limits; default: all",
    )
    add("--rounds", type=int, default=9, help="timed rounds; default: 9")
    add("--json", type=Path, metavar="FILE", help="write the results there")
    add("--chart", type=Path, metavar="FILE", help="a .png or .svg; chart.py redraws it from JSON")
    add("--tiny", action="store_true", help="sizes for testing the benchmark; times mean nothing")
    arguments = parser.parse_args()
    arguments.only = [one for name in arguments.only for one in GROUPS.get(name, [name])]
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    for path in filter(None, (arguments.json, arguments.chart)):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            parser.error(f"cannot write {path}")
    if arguments.chart:
        if arguments.chart.suffix not in (".png", ".svg"):
            parser.error("--chart takes a .png or .svg file")
        if not set(chart.SECTIONS) & set(arguments.only):
            parser.error(f"--chart needs one of the sections {', '.join(chart.SECTIONS)}")
        if not importlib.util.find_spec("matplotlib"):
            parser.error("--chart needs matplotlib: run scripts/setup bench")
    return arguments


def measure(plan: Plan, sections: list[str]) -> dict[str, Any]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
    results: dict[str, Any] = {"machine": machine, "tiny": plan.tiny, "workloads": {}}
    print(f"{machine}. The columns with an x give embank's speed against a line.")

    def note_disk() -> float:
        return float(results.setdefault("disk_bytes_per_s", disk.bytes_a_second(plan.tiny)))

    for section in sections:
        if section == "clients":
            count = 3 if plan.tiny else 16
            results["clients"] = clients.measure(plan.sized(STEP), count, plan.rounds)
            report.print_clients(results["clients"])
        elif section == "alter":
            results["alter"] = alter.measure(2e6 if plan.tiny else 2e9)
            report.print_alter(results["alter"])
        elif section in logged.STORES:
            stores = logged.measure(section, plan.sized(STEP), plan.tiny)
            results["log"] = results.get("log", {}) | stores
            report.print_log(stores, note_disk())
        else:
            for workloads in plan.races(section):
                results["workloads"] |= workloads
                for title, figures in workloads.items():
                    report.print_workload(title, figures)
                    if log_bytes := max(one["log_bytes"] for one in figures.values()):
                        report.print_disk(log_bytes, note_disk())
    results["targets"] = targets.assess(results)
    return results


def main() -> None:
    arguments = parse_arguments()
    for number in STOP_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, stop)
    for name in CREDENTIALS:
        os.environ.pop(name, None)
    plan = Plan(arguments.peers, arguments.rounds, arguments.tiny)
    start = time.monotonic()
    try:
        results = measure(plan, [section for section in SECTIONS if section in arguments.only])
    except BenchError as error:
        sys.exit(str(error))
    report.print_targets(results["targets"])
    versions = [one["version"] for each in results["workloads"].values() for one in each.values()]
    print("\nVersions:", "; ".join(dict.fromkeys(filter(None, versions))))
    print(f"All computed the same rows. The run took {time.monotonic() - start:.0f} s.")
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    if arguments.chart:
        chart.draw(results, arguments.chart)


def stop(number: int, frame: object) -> None:
    """Unwinds, which ends the contenders. A second signal must not cut that short."""
    for each in STOP_SIGNALS:
        signal.signal(each, signal.SIG_IGN)
    sys.exit(128 + number)


if __name__ == "__main__":
    main()
