"""One optimizer step of some tables of a store, as one push."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

import embank
from embank._known_tables import KnownTables, Rate, push_at_current_rates
from embank.torch._lookups import for_store
from embank.torch._parameter.gradient import Entry, Gradient, scale_all
from embank.torch._parameter.handle import TableHandle
from embank.torch._prefetch import prefetches_of
from embank.torch._ranks.rounds import round_of
from embank.torch._state.copies import before_change

Tables = Mapping[str, list[TableHandle]]


def gradients_of(handles: list[TableHandle]) -> list[Gradient]:
    return [gradient for each in handles if (gradient := each.gradient) and gradient.is_real]


def entries_of(gradients: list[Gradient], layer_order: Mapping[int, int]) -> list[Entry]:
    """In the order of the layers in the model, which fixes the rounding of their sum."""
    entries = [entry for each in gradients for entry in each.own_entries()]
    if len(entries) > 1:
        entries.sort(key=lambda entry: layer_order.get(entry.layer, -1))
    return entries


def has_overflowed(optimizer: torch.optim.Optimizer) -> bool:
    """`GradScaler` leaves the skipping and the unscaling to an optimizer that says it can."""
    return bool(getattr(optimizer, "found_inf", False))


def push_step(
    optimizer: torch.optim.Optimizer,
    store: embank.Store,
    tables: Tables,
    rates: Callable[[KnownTables, list[str]], Mapping[str, float | Rate]],
    layer_order: Mapping[int, int],
    factors: Mapping[str, float],
) -> None:
    """Pushes even nothing, since other ranks may wait for it. The gradients stay with the handles.

    `rates` is asked about the tables that have a gradient. `factors` scale some of them.
    """
    training = next(iter(tables.values()))[0].training
    round = round_of(store, tables, training.sync)
    loss_scale = getattr(optimizer, "grad_scale", None)
    updates: dict[str, Any] = {}
    versions: dict[str, int] = {}
    pushed: list[Gradient] = []
    for name, handles in tables.items():
        if not (gradients := gradients_of(handles)):
            continue  # As in torch, a table without a gradient takes no step.
        pushed += gradients
        if loss_scale is not None:
            scale_all((part for each in gradients for part in each.tensors()), 1 / loss_scale)
        factor = factors.get(name, 1) / handles[0].ranks_to_average()
        updates[name] = [
            (
                each.lookup.feature(),
                for_store(each.gradient if factor == 1 else each.gradient * factor),
            )
            for each in entries_of(gradients, layer_order)
        ]
        if pulled := [each.version for each in gradients if each.version is not None]:
            versions[name] = min(pulled)
    names = list(updates)
    before_change(h.rows_view for name in names for h in tables[name] if h.has_gradient())
    with prefetches_of(store).across_step(store, set(tables)):
        push_at_current_rates(store, updates, versions, lambda known: rates(known, names), round)
    for gradient in pushed:
        gradient.version = None  # If the program keeps it, it does so on purpose.
        gradient.was_pushed = True
    for handles in tables.values():
        for handle in handles:
            handle.training.was_stepped = True
            handle.training.steps += handle.table in updates
