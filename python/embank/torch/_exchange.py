"""Makes a handle's `.grad` the gradient of its table, over all layers and ranks that read it.

DDP averages dense gradients during `backward`. Row gradients go straight to the store, and travel
between the ranks only if a program looks at them, as clipping does.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from embank.torch._gradient import Gradient, Sums, of_each_id, sum_by_id
from embank.torch._ranks import from_every_rank, true_on_any_rank, world_size
from embank.torch._watch import last_backward

if TYPE_CHECKING:
    from embank.torch._handle import TableHandle


def summed_for_all_ranks(handle: TableHandle) -> Sums:
    """With several ranks this is a collective call, for all tables of the handle's optimizer."""
    gradient = handle.ensure_gradient()
    if handle.is_shared_by_ranks():
        if gradient.exchanged_after != last_backward():
            _exchange([handle, *handle.companions()])
    elif gradient.entries:
        for other in handle.twins():
            if other.gradient is not None:
                gradient.take_from(other.gradient)
    return gradient.summed(handle.ranks_to_average())


def share_overflow(handles: list[TableHandle], found_inf: torch.Tensor) -> None:
    """Makes the ranks' `GradScaler`s agree, since a row's overflow shows on one rank alone."""
    if world_size() > 1 and any(handle.training.sync is not False for handle in handles):
        found_inf.fill_(true_on_any_rank(found_inf))


def _exchange(handles: list[TableHandle]) -> None:
    tables: dict[str, Gradient] = {}
    for handle in handles:
        gradient = handle.ensure_gradient()
        gradient.exchanged_after = last_backward()
        if tables.setdefault(handle.table, gradient) is not gradient:
            tables[handle.table].take_from(gradient)
    own = {}
    for name, gradient in tables.items():
        if gradient.is_real:
            ids, rows = sum_by_id(*of_each_id(gradient.own_entries(), gradient.no_rows))
            own[name] = ids.cpu(), rows.cpu()  # A CUDA tensor would arrive on its sender's GPU.
    ranks = from_every_rank(own)
    share = slice(torch.distributed.get_rank(), None, len(ranks))
    divisor = handles[0].ranks_to_average()
    for name, gradient in tables.items():
        if parts := [each[name] for each in ranks if name in each]:
            joined = (
                torch.cat(each).to(gradient.no_rows.device) for each in zip(*parts, strict=True)
            )
            ids, rows = sum_by_id(*joined)
            gradient.replace(Sums(ids, rows.div_(divisor), divisor, share))
            gradient.is_real = True
