"""Pooling in torch, for the two cases that the store's cannot serve: learned weights and norms."""

import numpy as np
import torch

from embank.torch._inputs import Integers

MODES = ("sum", "mean", "sqrtn")


def bag_of_each_id(offsets: Integers) -> torch.Tensor:
    return torch.from_numpy(np.repeat(np.arange(len(offsets) - 1), np.diff(offsets)))


def shares(weights: torch.Tensor, offsets: Integers, mode: str) -> torch.Tensor:
    """How much of each id's row goes into its bag: its weight over the bag's divisor."""
    if mode == "sum":
        return weights
    bag = bag_of_each_id(offsets).to(weights.device)
    terms = weights if mode == "mean" else weights.square()
    totals = weights.new_zeros(len(offsets) - 1).index_add(0, bag, terms)[bag]
    # Masking only the quotient would leave a NaN in its gradient.
    usable = totals != 0
    totals = torch.where(usable, totals, 1.0)
    return weights * usable / (totals if mode == "mean" else totals.sqrt())


def pool(rows: torch.Tensor, weights: torch.Tensor, offsets: Integers, mode: str) -> torch.Tensor:
    weighted = rows * shares(weights.to(rows), offsets, mode).unsqueeze(1)
    bags = weighted.new_zeros(len(offsets) - 1, rows.shape[1])
    return bags.index_add(0, bag_of_each_id(offsets).to(rows.device), weighted)
