"""What a forward pass read from a table: enough to push its gradient later."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

import embank
from embank.torch._inputs import Floats, Integers
from embank.torch._pooling import bag_of_each_id, shares


@dataclass(frozen=True)
class RowLookup:
    """One row for each of the flat `ids`. `kept` are their places among padding, if any."""

    ids: Integers
    kept: NDArray[np.intp] | None = None

    def feature(self) -> Integers:
        return self.ids

    def without_padding(self, gradient: torch.Tensor) -> torch.Tensor:
        return gradient if self.kept is None else gradient[torch.from_numpy(self.kept)]

    def gradient_of_each_id(self, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


@dataclass(frozen=True)
class BagLookup:
    """One row for each bag, pooled by the store."""

    ids: Integers
    offsets: Integers
    weights: Floats | None
    mode: str

    def feature(self) -> embank.Bags:
        return embank.Bags(self.ids, self.offsets, weights=self.weights, combiner=self.mode)

    def without_padding(self, gradient: torch.Tensor) -> torch.Tensor:
        return gradient  # padding left the bags before they were pooled

    def gradient_of_each_id(self, gradient: torch.Tensor) -> torch.Tensor:
        weights = np.ones(len(self.ids), np.float32) if self.weights is None else self.weights
        share = shares(torch.from_numpy(weights), self.offsets, self.mode).to(gradient.device)
        return gradient[bag_of_each_id(self.offsets)] * share.unsqueeze(1)


Lookup = RowLookup | BagLookup
