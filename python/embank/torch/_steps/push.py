"""One optimizer step of some tables of a store, as one push."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import embank
from embank._known_tables import KnownTables, Rate, push_at_current_rates
from embank.torch._lookups import for_store
from embank.torch._parameter.gradient import AnyEntry, Gradient, SummedEntry, as_tensors, scale_all
from embank.torch._parameter.handle import TableHandle
from embank.torch._prefetch import prefetches_of
from embank.torch._ranks.group import world_size
from embank.torch._ranks.rounds import round_of
from embank.torch._state.copies import before_change

Tables = Mapping[str, list[TableHandle]]


def gradients_of(handles: list[TableHandle]) -> list[Gradient]:
    return [gradient for each in handles if (gradient := each.gradient) and gradient.is_real]


def entries_of(gradients: list[Gradient], layer_order: Mapping[int, int]) -> list[AnyEntry]:
    """In the order of the layers in the model, which fixes the rounding of their sum."""
    entries: list[AnyEntry] = []
    for each in gradients:
        entries += each.own_entries()
    if len(entries) > 1:
        entries.sort(key=lambda entry: layer_order.get(entry.layer, -1))
    return entries


def _update(gradients: list[Gradient], layer_order: Mapping[int, int], factor: float) -> Any:
    """A table's entry in the push."""
    entries: Sequence[AnyEntry] = entries_of(gradients, layer_order)
    if len(entries) == 1 and factor == 1 and isinstance(entries[0], SummedEntry):
        return entries[0].summed
    on_host = all(isinstance(each, SummedEntry) or each.gradient.is_cpu for each in entries)
    if not (on_host and abs(factor) <= 1):
        entries = as_tensors(entries, gradients[0].counts_ids)
    parts: list[Any] = []
    for each in entries:
        if isinstance(each, SummedEntry):
            parts.append(each.summed if factor == 1 else each.summed.times(factor))
        else:
            rows = each.gradient if factor == 1 else each.gradient * factor
            parts.append((each.lookup.feature(), for_store(rows)))
    return parts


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
    views, is_alone = [], world_size() == 1
    for name, handles in tables.items():
        gradients = []
        for handle in handles:
            if (gradient := handle.gradient) is not None and gradient.is_real:
                gradients.append(gradient)
                views.append(handle.rows_view)
                if (version := gradient.version) is not None:
                    versions[name] = min(version, versions.get(name, version))
        if not gradients:
            continue  # As in torch, a table without a gradient takes no step.
        pushed += gradients
        if loss_scale is not None:
            scale_all((part for each in gradients for part in each.tensors()), 1 / loss_scale)
        factor = factors.get(name, 1) / (1 if is_alone else handles[0].ranks_to_average())
        updates[name] = _update(gradients, layer_order, factor)
    names = list(updates)
    before_change(views)
    with prefetches_of(store).across_step(store, set(tables)):
        push_at_current_rates(store, updates, versions, lambda known: rates(known, names), round)
    for gradient in pushed:
        gradient.version = None  # If the program keeps it, it does so on purpose.
        gradient.was_pushed = True
    for handles in tables.values():
        for handle in handles:
            handle.training.was_stepped = True
            handle.training.steps += handle.table in updates
