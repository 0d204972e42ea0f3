"""Makes a handle's `.grad` the gradient of its table, over all layers and ranks that read it.

DDP averages dense gradients during `backward`. Row gradients go straight to the store, and travel
between the ranks only if a program looks at them, as clipping does. A rank that does not look
gives its part when it next meets the others, which is at its step at the latest.
"""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray

import embank
from embank.torch._inputs import table_error
from embank.torch._parameter.base import HandleBase
from embank.torch._parameter.gradient import Entry, Gradient, Sums
from embank.torch._parameter.watch import last_backward
from embank.torch._ranks.group import from_every_rank, world_size
from embank.torch._ranks.meetings import team, timeout_of

_READ_ALONE = (
    "its gradient is the mean over all ranks, so reading it needs them all. Read it on every rank, "
    "and log it on one. One rank alone can read it only right before the optimizer's step, after "
    "the last backward pass and any other collective call"
)
_EVERY_RANK = (
    "Under torch.distributed, every rank takes every step. A rank that has run out of data must go "
    "on with empty batches, since DDP's join() does not step for it. If the others are only slow, "
    "raise the timeout of embank.connect. To let each rank push on its own, train the tables with "
    "embank.torch.Optimizer(model, sync=False)"
)


class _Offer(NamedTuple):
    """What one rank brings to an exchange."""

    reads: bool
    was_read: bool  # It has already used these gradients as if they were complete.
    was_pushed: bool  # They are left over from its last step.
    # Arrays pickle faster than tensors, and those of a GPU would arrive on their sender's.
    tables: dict[str, list[NDArray[Any]] | None]  # The ids, their sums, and any repeats.


def summed_for_all_ranks(handle: HandleBase) -> Sums:
    """With several ranks this waits for the others, and covers all tables of its optimizer."""
    gradient = handle.ensure_gradient()
    if handle.is_shared_by_ranks():
        while gradient.exchanged_after != last_backward():
            if team().meet(timeout_of(handle.source), reads=True) is None:
                raise _late(handle, "give their gradients", _READ_ALONE)
            _exchange(handle, reads=True)
        gradient.read_after = last_backward()
    elif (twins := handle.twins()) and _has_rows(gradient):
        # The first that is read gets the sum, and the others then have nothing to take it back for.
        for twin in twins:
            if twin.gradient is not None and _has_rows(twin.gradient):
                gradient.take_from(twin.gradient)
    return gradient.summed(handle.ranks_to_average())


def meet_ranks(handle: HandleBase, purpose: str, has_news: bool = False) -> bool:
    """Waits until all ranks have called this, and says whether any of them `has_news`.

    Meanwhile it serves those that read the gradients of the handle's optimizer.
    """
    while heard := team().meet(timeout_of(handle.source), has_news=has_news):
        if not heard.reads:
            return heard.has_news
        _exchange(handle, reads=False)
    raise _late(handle, purpose, _EVERY_RANK)


def before_unscaling(handles: list[HandleBase]) -> None:
    """A rank that is still to read the scaled gradients must not get unscaled ones."""
    if _share_scale(handles):
        meet_ranks(handles[0], "unscale their gradients")


def share_overflow(handles: list[HandleBase], found_inf: torch.Tensor) -> None:
    """Makes the ranks' `GradScaler`s agree, since a row's overflow shows on one rank alone."""
    if _share_scale(handles) and meet_ranks(handles[0], "check for an overflow", bool(found_inf)):
        found_inf.fill_(1)
        # There will be no step at which to serve a rank that logs the gradients.
        _exchange(handles[0], reads=False)


def _has_rows(gradient: Gradient) -> bool:
    return any(map(len, gradient.tensors()))


def _share_scale(handles: list[HandleBase]) -> bool:
    return world_size() > 1 and any(handle.training.sync is not False for handle in handles)


def _late(handle: HandleBase, purpose: str, advice: str) -> embank.Error:
    return embank.TimeoutError(
        f"table {handle.table!r}: rank {team().rank} has waited {timeout_of(handle.source):g} s "
        f"for the other ranks to {purpose}. {advice[0].upper()}{advice[1:]}"
    )


def _exchange(handle: HandleBase, reads: bool) -> None:
    """A collective call. Either all ranks then hold the mean gradients, or none has changed."""
    handles = _in_one_order([handle, *handle.companions()]) if handle.is_shared_by_ranks() else []
    tables: dict[str, list[Gradient]] = {}
    for each in handles:
        tables.setdefault(each.table, []).append(each.ensure_gradient())
    device = handle.empty.device  # NCCL sends objects by way of the current GPU.
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        offers = from_every_rank(_offer(tables, reads))
    if not _may_exchange(handle, offers, reads):
        return
    share, divisor = (team().rank, len(offers)), handle.ranks_to_average()
    for name, (first, *twins) in tables.items():
        for twin in twins:
            first.take_from(twin)
        if parts := [part for offer in offers if (part := offer.tables[name]) is not None]:
            sums = first.sum_of([e for part in parts for e in _entries(part, first)], divisor)
            sums.share = share
            first.replace(sums)
            first.is_real = True
        for gradient in first, *twins:
            gradient.exchanged_after = last_backward()


def _in_one_order(handles: list[HandleBase]) -> list[HandleBase]:
    """Of the layers on one table, the same must get the sum on all ranks, or norms would differ."""
    places: dict[int, int] = {}
    for optimizer in handles[0].training.holders:
        held = (each for group in optimizer.param_groups for each in group["params"])
        for place, each in enumerate(held):
            places[id(each)] = min(place, places.get(id(each), place))
    return sorted(handles, key=lambda each: places.get(id(each), 0))


def _offer(tables: dict[str, list[Gradient]], reads: bool) -> _Offer:
    real = [each for gradients in tables.values() for each in gradients if each.is_real]
    was_read = any(each.read_after == last_backward() for each in real)
    offer = _Offer(reads, was_read, bool(real) and all(each.was_pushed for each in real), {})
    for name, gradients in tables.items():
        offer.tables[name] = None
        if any(each.is_real for each in gradients):
            entries = [entry for each in gradients for entry in each.own_entries()]
            sums = gradients[0].sum_of(entries)
            tensors = (each for each in (sums.ids, sums.rows, sums.repeats) if each is not None)
            offer.tables[name] = [each.numpy(force=True) for each in tensors]
    return offer


def _entries(part: list[NDArray[Any]], like: Gradient) -> list[Entry]:
    ids, rows, *repeats = (torch.from_numpy(each).to(like.no_rows.device) for each in part)
    return Sums(ids, rows, repeats=next(iter(repeats), None)).as_entries()


def _may_exchange(handle: HandleBase, offers: list[_Offer], reads: bool) -> bool:
    """Ranks at different points of their loops must not mix gradients. Those at fault raise."""
    readers = [each for each in offers if each.reads]
    if any(each.was_pushed for each in readers) and any(
        not each.was_pushed and (not each.reads or any(each.tables.values())) for each in offers
    ):
        if reads and offers[team().rank].was_pushed:
            raise table_error(handle.table, _READ_ALONE)
        return False
    if any(each.tables.keys() != offers[0].tables.keys() for each in offers):
        if reads:
            cause = "the ranks do not have the same tables in its optimizer, or read them in turn"
            raise table_error(handle.table, f"{cause}, but {_READ_ALONE}")
        return False
    if readers and any(each.was_read and not each.was_pushed for each in offers):
        cause = "one rank has used its gradient before another had made its last backward pass"
        raise table_error(handle.table, f"{cause}, but {_READ_ALONE}")
    return True
