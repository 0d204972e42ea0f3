"""What a forward pass read from a table: enough to push its gradient later."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import torch

import embank
from embank.torch._inputs import unpadded_positions
from embank.torch._pooling import bag_of_each_id, pooling_factors


@dataclass(slots=True)
class RowLookup:
    """One row for each of `ids`, which have any shape. The id `padding` takes no gradient."""

    ids: torch.Tensor
    padding: int | None = None

    def feature(self) -> Any:
        return for_store(self.ids)

    def arrays(self) -> tuple[Any, Any, Any, str | None]:
        """The ids, offsets, weights and mode of a lookup on the CPU."""
        return self.ids.numpy(), None, None, None

    def reads_the_same(self, other: Lookup) -> bool:
        return isinstance(other, RowLookup) and _equal(self.ids, other.ids)

    def to_push(self, gradient: torch.Tensor) -> tuple[Lookup, torch.Tensor]:
        """The lookup and a copy of its gradient, both flat and without padding."""
        flat = self if self.ids.ndim == 1 else RowLookup(self.ids.view(-1))
        if self.padding is None:
            return flat, _copy_as_matrix(gradient)
        kept = unpadded_positions(flat.ids, self.padding)
        rows = gradient.reshape(-1, gradient.shape[-1]).index_select(0, kept.to(gradient.device))
        return RowLookup(flat.ids.index_select(0, kept)), rows.float()

    def gradient_of_each_id(self, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


@dataclass(slots=True)
class BagLookup:
    """One row for each bag, pooled by the store. Padding has already left the bags."""

    ids: torch.Tensor
    offsets: torch.Tensor
    weights: torch.Tensor | None
    mode: str
    padding: ClassVar[None] = None

    def feature(self) -> embank.Bags:
        weights = None if self.weights is None else for_store(self.weights)
        return embank.Bags(for_store(self.ids), for_store(self.offsets), weights, self.mode)

    def arrays(self) -> tuple[Any, Any, Any, str]:
        weights = None if self.weights is None else self.weights.numpy()
        return self.ids.numpy(), self.offsets.numpy(), weights, self.mode

    def reads_the_same(self, other: Lookup) -> bool:
        if not isinstance(other, BagLookup) or self.mode != other.mode:
            return False
        if not (_equal(self.ids, other.ids) and _equal(self.offsets, other.offsets)):
            return False
        if self.weights is None or other.weights is None:
            return self.weights is other.weights
        return _equal(self.weights, other.weights)

    def to_push(self, gradient: torch.Tensor) -> tuple[Lookup, torch.Tensor]:
        return self, _copy_as_matrix(gradient)

    def gradient_of_each_id(self, gradient: torch.Tensor) -> torch.Tensor:
        device, count = gradient.device, len(self.ids)
        weights = gradient.new_ones(count) if self.weights is None else self.weights.to(device)
        bag = bag_of_each_id(self.offsets, count).to(device)
        factors = pooling_factors(weights, bag, len(gradient), self.mode)
        return gradient.index_select(0, bag).mul_(factors.unsqueeze(1))


Lookup = RowLookup | BagLookup


def for_store(tensor: torch.Tensor) -> Any:
    """Turns a CPU tensor into an array, which the store takes with fewer checks."""
    return tensor.numpy() if tensor.is_cpu else tensor


def _equal(own: torch.Tensor, on_host: torch.Tensor) -> bool:
    return on_host.equal(own if own.is_cpu else own.cpu())


def _copy_as_matrix(gradient: torch.Tensor) -> torch.Tensor:
    """Copies a gradient into a contiguous float32 matrix, in one pass.

    Autograd's own memory is never safe to keep: it may be the caller's tensor, or become a dense
    parameter's .grad, and either may be edited before the step.
    """
    if gradient.dtype is torch.float32 and gradient.is_contiguous():
        owned = gradient.clone()  # It is quicker to call.
    else:
        owned = gradient.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    return owned if owned.ndim == 2 else owned.view(-1, owned.shape[-1])
