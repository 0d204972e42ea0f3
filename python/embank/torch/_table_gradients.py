"""The gradients of one table, from all the layers that read it, and their face towards torch."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch

from embank.torch._layer import Layer
from embank.torch._tape import Entry


class TableGradients:
    """Claims the tapes of `layers`, which share a table, for as long as it lives."""

    def __init__(self, layers: list[Layer]) -> None:
        self.layers = layers
        self.name = layers[0].table.name
        for layer in layers:
            layer.tape.claimants.add(self)

    def entries(self) -> list[Entry]:
        return [entry for layer in self.layers for entry in layer.tape.entries]

    def clear(self) -> None:
        for layer in self.layers:
            layer.tape.clear()

    def scale(self, factor: float) -> None:
        if factor != 1:
            for entry in self.entries():
                entry.gradient.mul_(factor)

    def joined(self) -> torch.Tensor:
        """All gradients as one tensor. Editing it in place edits what will be pushed."""
        entries = self.entries()
        if not entries:
            return self._no_rows()
        if len(entries) == 1:
            return entries[0].gradient
        device = entries[0].gradient.device
        joined = torch.cat([entry.gradient.to(device) for entry in entries])
        parts = joined.split([len(entry.gradient) for entry in entries])  # type: ignore[no-untyped-call]
        for entry, part in zip(entries, parts, strict=True):
            entry.gradient = part
        return joined

    def by_id(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The distinct ids, and the sum of each one's gradients, on the CPU."""
        entries = self.entries()
        ids = np.concatenate([np.empty(0, np.int64), *(entry.lookup.ids for entry in entries)])
        gradients = [entry.lookup.gradient_of_each_id(entry.gradient).cpu() for entry in entries]
        return sum_duplicates(torch.from_numpy(ids), torch.cat([self._no_rows().cpu(), *gradients]))

    def _no_rows(self) -> torch.Tensor:
        layer = self.layers[0]
        return layer.placement.new_empty((0, layer.embedding_dim), dtype=torch.float32)


def sum_duplicates(ids: torch.Tensor, gradients: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    distinct, places = torch.unique(ids, return_inverse=True)
    sums = gradients.new_zeros(len(distinct), gradients.shape[1])
    return distinct, sums.index_add_(0, places, gradients)


class StandIn(torch.nn.Parameter):
    """The one "parameter" of a table's param group.

    `GradScaler` checks and unscales whatever it finds in `.grad`. Here that is made when it is
    read, so loops without a scaler pay nothing for it.
    """

    gradients: TableGradients

    def __new__(cls, layers: list[Layer]) -> StandIn:
        stand_in: StandIn = super().__new__(cls, torch.empty(0))
        stand_in.gradients = TableGradients(layers)
        return stand_in

    @property
    def grad(self) -> torch.Tensor | None:
        # Never None: GradScaler refuses an optimizer in which it found nothing to check.
        return self.gradients.joined()

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        if value is not None:
            raise TypeError(f"the gradient of table {self.gradients.name!r} can only be cleared")
        self.gradients.clear()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return StandIn, (self.gradients.layers,)

    def __deepcopy__(self, memo: dict[int, Any]) -> StandIn:
        return StandIn(copy.deepcopy(self.gradients.layers, memo))
