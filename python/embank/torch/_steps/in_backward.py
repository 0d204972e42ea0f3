"""Makes one push of the steps that torch's `_apply_optimizer_in_backward` takes in a backward pass.

It gives each parameter an optimizer of its own, which would otherwise push one table at a time.
"""

import weakref
from typing import NamedTuple, cast

import torch

import embank
from embank._known_tables import KnownTables, Rate
from embank.torch._parameter.gradient import Gradient
from embank.torch._parameter.handle import TableHandle
from embank.torch._steps.holders import Group
from embank.torch._steps.push import push_step
from embank.torch._steps.stock_step import StockStep


class _Step(NamedTuple):
    optimizer: torch.optim.Optimizer
    group: Group
    handle: TableHandle
    gradient: Gradient | None  # torch clears the handle's own right after the step.


class _Pending:
    """The steps of one backward pass. Autograd calls it when that pass ends."""

    def __init__(self) -> None:
        self.steps: dict[embank.Store, dict[str, _Step]] = {}

    def __call__(self) -> None:
        for store, steps in self.steps.items():
            try:
                for step in steps.values():
                    step.handle.gradient = step.gradient
                _push(store, dict(sorted(steps.items())))
            finally:
                for step in steps.values():
                    step.handle.gradient = None


# By the number of the backward pass. Autograd holds each, and drops it if the pass fails.
_PENDING: weakref.WeakValueDictionary[int, _Pending] = weakref.WeakValueDictionary()


def defer_step(optimizer: torch.optim.Optimizer, held: list[tuple[Group, TableHandle]]) -> bool:
    """Whether this is such a step, which then waits for the end of the backward pass."""
    if len(held) != 1 or (backward := torch._C._current_graph_task_id()) < 0:
        return False
    group, handle = held[0]
    if handle.training.in_backward != [optimizer]:
        return False
    if (pending := _PENDING.get(backward)) is None:
        pending = _PENDING[backward] = _Pending()
        torch.autograd.Variable._execution_engine.queue_callback(pending)
    step = _Step(optimizer, group, handle, handle.gradient)
    steps = pending.steps.setdefault(cast(embank.Store, handle.source), {})
    return steps.setdefault(handle.table, step) is step


def _push(store: embank.Store, steps: dict[str, _Step]) -> None:
    parts = {n: StockStep(s.optimizer, store, [(s.group, s.handle)]) for n, s in steps.items()}

    def rates(known: KnownTables, names: list[str]) -> dict[str, float | Rate]:
        return {name: parts[name].rates(known, [name])[name] for name in names}

    tables = {name: part.tables[name] for name, part in parts.items()}
    factors = {name: part.factors.get(name, 1) for name, part in parts.items()}
    with torch.no_grad():
        push_step(next(iter(steps.values())).optimizer, store, tables, rates, {}, factors)
    for part in parts.values():
        part.count()
