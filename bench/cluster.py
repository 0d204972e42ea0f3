"""Measures what a training step costs on three nodes and on one, over TCP on this machine."""

import argparse
from dataclasses import replace

import numpy as np

from contenders import TCP, on_nodes
from embank._bench import positive
from embank._bench.workloads import STEP
from processes import running
from rounds import Race
from standalone import NO_CHECKPOINTS

GOAL = 1.5  # The most CPU time that three nodes may spend for each unit that one spends.
# It takes no checkpoint, which would fall into a round.
LOG = {"log": True, "settings": NO_CHECKPOINTS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=9, help="timed rounds; default: 9")
    rounds = parser.parse_args().rounds
    for title, options in ("step over TCP, in memory", {}), ("step over TCP, with the log", LOG):
        work = replace(STEP, title=title, per_round=20)
        node = replace(TCP, options={**TCP.options, **options})
        with running([(node, work), (on_nodes(node, 3), work)]) as ready:
            figures = Race(ready).run(rounds)[title]
        print(f"\n{title:<28}{'median ms':>12}{'CPU ms of the nodes':>22}")
        for name, one in figures.items():
            print(f"  {name:<26}{one['ms']:>12.2f}{np.median(one['rounds_server_cpu_ms']):>22.2f}")
        on_one, on_three = (one["rounds_server_cpu_ms"] for one in figures.values())
        low, middle, high = np.percentile(np.divide(on_three, on_one), [0, 50, 100])
        print(f"  CPU, 3 : 1: {middle:.2f} ({low:.2f} to {high:.2f}); goal: {GOAL}", flush=True)


if __name__ == "__main__":
    main()
