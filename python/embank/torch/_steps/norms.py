"""The gradient norms that clipping needs. In one process they never wait for a GPU."""

from collections.abc import Iterable, Mapping

import torch

from embank.torch._parameter.gradient import sum_by_id
from embank.torch._pooling import segment_sum
from embank.torch._ranks.group import from_every_rank, world_size


def norm_of_rows(tables: Mapping[str, tuple[torch.Tensor, torch.Tensor]]) -> torch.Tensor:
    """The norm of these ids' gradients as the store will see them: summed, over all ranks.

    Each rank's own norm would not do: the ranks would clip their dense parameters by different
    factors, and drift apart. The tables are given by name.
    """
    if world_size() == 1:
        return norm_of_tensors(_sums(*table) for table in tables.values())
    distinct = {key: sum_by_id(*table) for key, table in tables.items()}
    # A pickled CUDA tensor would arrive on its sender's GPU.
    own = {key: (ids.cpu(), sums.cpu()) for key, (ids, sums) in distinct.items()}
    by_table: dict[str, list[tuple[torch.Tensor, torch.Tensor]]] = {}
    for rank in from_every_rank(own):
        for key, part in rank.items():
            by_table.setdefault(key, []).append(part)
    joined = (zip(*parts, strict=True) for parts in by_table.values())
    return norm_of_tensors(_sums(torch.cat(ids), torch.cat(sums)) for ids, sums in joined)


def norm_of_tensors(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    """The joint norm. It stays on a GPU if any tensor is there, to avoid synchronising."""
    norms = [_norm(tensor) for tensor in tensors if tensor.numel()]
    if not norms:
        return torch.zeros((), dtype=torch.float32, device="cpu")
    if len(norms) == 1:
        return norms[0]
    device = next((norm.device for norm in norms if not norm.is_cpu), norms[0].device)
    return _norm(torch.stack([norm.to(device) for norm in norms]))


def _norm(tensor: torch.Tensor) -> torch.Tensor:
    values = tensor.coalesce().values() if tensor.is_sparse else tensor
    at_least_float32 = torch.promote_types(values.dtype, torch.float32)
    norm: torch.Tensor = torch.linalg.vector_norm(values.detach(), dtype=at_least_float32)
    return norm


def _sums(ids: torch.Tensor, gradients: torch.Tensor) -> torch.Tensor:
    """Sums the gradients by id. On a GPU it pads with zero rows, as counting would synchronise."""
    if not ids.is_cuda:
        return sum_by_id(ids, gradients)[1]
    return segment_sum(gradients, torch.searchsorted(ids.sort().values, ids), len(ids))
