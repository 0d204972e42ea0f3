"""What the write-ahead log costs over a long run, with the checkpoints that it starts.

The stores do not take turns as in rounds.py, since a checkpoint would then run in untimed pauses.
"""

import dataclasses
import math
from typing import Any

from contenders import EMBEDDED, HOST, TCP, System, with_log
from embank._bench.workloads import Batches, Floats, Ids, Workload
from processes import running
from rounds import check_same_rows
from worker import LongRun

CHECKPOINTS = 2
MOST_SECONDS = 60.0  # For each store with a log.
# By section. One for all three stores would take too long.
STORES = {"log": [EMBEDDED, HOST], "log-tcp": [TCP]}


def _run(
    system: System, workload: Workload, batches: list[Ids], *until: float
) -> tuple[LongRun, Floats]:
    """Each store ends before the next starts, so that none meets another's writes to the disk."""
    with running([(system, workload)]) as (process,):
        process.call("load", batches, {})
        return process.call("run_long", *until), process.call("rows", batches[0])


def measure(section: str, workload: Workload, tiny: bool) -> dict[str, dict[str, Any]]:
    """For each store, the mean time of a step with the log and of as many steps without."""
    batches, results = Batches(workload, same_hot_ids=True).take(100), {}
    for system in STORES[section]:
        logging = with_log(system)
        if tiny:
            options = {**logging.options, "settings": '[storage]\nmax_log_bytes = "4MiB"\n'}
            logging = dataclasses.replace(logging, options=options)
        logged, rows = _run(logging, workload, batches, math.inf, CHECKPOINTS, MOST_SECONDS)
        plain, expected = _run(system, workload, batches, logged.steps, math.inf, math.inf)
        check_same_rows("the log", {system.name: expected, logging.name: rows})
        results[system.name] = {
            "steps": logged.steps,
            "checkpoints": logged.checkpoints,
            "log_bytes": logged.log_bytes,
            "ms": logged.seconds * 1e3 / logged.steps,
            "plain_ms": plain.seconds * 1e3 / plain.steps,
        }
    return results
