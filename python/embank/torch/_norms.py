"""The gradient norms that clipping needs."""

from collections.abc import Iterable

import torch

from embank.torch._ranks import from_every_rank, world_size
from embank.torch._table_gradients import TableGradients, sum_duplicates


def norm_of_rows(tables: Iterable[TableGradients]) -> float:
    """The norm of the update that the store will see: duplicates summed, over all ranks.

    Each rank's own norm would not do: the ranks would clip their dense parameters by different
    factors, and drift apart.
    """
    sums = [table.by_id() for table in tables]
    if world_size() > 1:
        sums = [_merged(parts) for parts in zip(*from_every_rank(sums), strict=True)]
    return norm_of_tensors(gradients for _, gradients in sums)


def norm_of_tensors(tensors: Iterable[torch.Tensor]) -> float:
    norms = [_norm(tensor) for tensor in tensors]
    if not norms:
        return 0.0
    # Stacked on one device, so that the host waits for it once.
    return float(_norm(torch.stack([norm.to(norms[0].device) for norm in norms])))


def _norm(tensor: torch.Tensor) -> torch.Tensor:
    values = tensor.coalesce().values() if tensor.is_sparse else tensor
    at_least_float32 = torch.promote_types(values.dtype, torch.float32)
    norm: torch.Tensor = torch.linalg.vector_norm(values.detach(), dtype=at_least_float32)
    return norm


def _merged(parts: Iterable[tuple[torch.Tensor, ...]]) -> tuple[torch.Tensor, torch.Tensor]:
    ids, gradients = zip(*parts, strict=True)
    return sum_duplicates(torch.cat(ids), torch.cat(gradients))
