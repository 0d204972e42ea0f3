"""Pooling in torch, for the two cases that the store's cannot serve: learned weights and norms."""

import torch

from embank.torch._inputs import table_error

MODES = ("sum", "mean", "sqrtn")


def pooling_mode(mode: str, table: str) -> str:
    if mode not in MODES:
        raise table_error(table, f"mode must be 'sum', 'mean' or 'sqrtn', not {mode!r}")
    return mode


def segment_sum(values: torch.Tensor, segments: torch.Tensor, count: int) -> torch.Tensor:
    """Row s of the `count` results is the sum of the values whose segment is s."""
    sums = values.new_zeros(count, *values.shape[1:])
    # For reproducible sums: index_put_ keeps a fixed order on a GPU, and index_add_ on the CPU.
    if values.is_cuda:
        return sums.index_put_((segments,), values, accumulate=True)
    return sums.index_add_(0, segments, values)


def bag_of_each_id(offsets: torch.Tensor, id_count: int) -> torch.Tensor:
    return torch.repeat_interleave(offsets.diff(), output_size=id_count)


def pooling_factors(
    weights: torch.Tensor, bag: torch.Tensor, bag_count: int, mode: str
) -> torch.Tensor:
    """How much of each id's row goes into its bag: its weight over the bag's divisor."""
    if mode == "sum":
        return weights
    terms = weights if mode == "mean" else weights.square()
    totals = segment_sum(terms, bag, bag_count)[bag]
    # Masking only the quotient would leave a NaN in its gradient.
    usable = totals != 0
    totals = totals.masked_fill(~usable, 1.0)
    return weights * usable / (totals if mode == "mean" else totals.sqrt())


def pool(
    rows: torch.Tensor, weights: torch.Tensor, offsets: torch.Tensor, mode: str
) -> torch.Tensor:
    bag, bag_count = bag_of_each_id(offsets, len(rows)).to(rows.device), len(offsets) - 1
    weighted = rows * pooling_factors(weights.to(rows), bag, bag_count, mode).unsqueeze(1)
    return segment_sum(weighted, bag, bag_count)
