"""A param group's learning rate, which starts afresh when its table gets another optimizer.

A group's "lr" is always what is pushed, so a schedule is scaled where it stands. Many schedulers
compute each rate from their own copy of the group's "initial_lr", and those copies must follow.
"""

import gc
import traceback
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from embank._known_tables import KnownTable

_RATES = ("lr", "initial_lr", "max_lr", "min_lr")
_FORMER = "former_initial_lrs"  # By these a scheduler's copy is known to be out of date.


def follow_table(group: dict[str, Any], table: KnownTable) -> bool:
    """Gives `group` the table's rate, if its own was meant for another optimizer, and says so."""
    is_outdated = not table.takes_rate_for(group.get("optimizer"))
    if is_outdated and "initial_lr" in group:
        group[_FORMER] = sorted({*group.get(_FORMER, ()), float(group["initial_lr"])})
        rates = {key: float(group[key]) for key in _RATES if key in group}
        peak = max(rates.values())
        for key, rate in rates.items():
            group[key] = table.lr * (rate / peak if peak else 1)
    elif is_outdated:
        group["lr"] = table.lr
    group["optimizer"] = table.optimizer
    return is_outdated


def is_scheduler_stepping() -> bool:
    """If so, it may have computed its rates already, and would write them over the scaled ones."""
    return any(
        frame.f_code.co_name == "step" and isinstance(frame.f_locals.get("self"), LRScheduler)
        for frame, _ in traceback.walk_stack(None)
    )


def align_schedulers(optimizer: torch.optim.Optimizer, groups: list[dict[str, Any]]) -> None:
    """Scales what schedulers still hold of rates from before an alter. Slow if there was one."""
    if not any(_FORMER in group for group in groups):
        return
    # An optimizer has no reference to its schedulers, so only the collector can find them.
    for each in gc.get_objects():
        if issubclass(type(each), LRScheduler) and vars(each).get("optimizer") is optimizer:
            _align(vars(each), groups)


def _align(scheduler: dict[str, Any], groups: list[dict[str, Any]]) -> None:
    for index, group in enumerate(groups[: len(scheduler.get("base_lrs", ()))]):
        old = float(scheduler["base_lrs"][index])
        if old not in group.get(_FORMER, ()) or "initial_lr" not in group:
            continue
        new = scheduler["base_lrs"][index] = float(group["initial_lr"])
        factor = new / old if old else 1
        if "max_lrs" in scheduler:
            scheduler["max_lrs"][index] = scheduler["max_lrs"][index] * factor
        # All groups share this floor, so with several it moves only if it is in this one's way.
        if "eta_min" in scheduler and (len(groups) == 1 or scheduler["eta_min"] > new):
            scheduler["eta_min"] *= factor
