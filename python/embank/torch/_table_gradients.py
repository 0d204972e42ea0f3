"""The gradients of one table from all its layers, and the parameter that shows them to torch."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterable
from typing import Any

import torch

import embank
from embank.torch._layer import Layer
from embank.torch._overflow import record_overflow_flag
from embank.torch._tape import Entry

_ALL: weakref.WeakSet[TableGradients] = weakref.WeakSet()


class TableGradients:
    """Claims the tapes of `layers` for the table `name`, for as long as it lives."""

    def __init__(self, layers: list[Layer], name: str) -> None:
        self.layers = layers
        self.name = name
        self.overflow_flags: list[torch.Tensor] = []
        self._tapes = [layer.tapes[name] for layer in layers]
        self._joined: tuple[list[Entry], torch.Tensor] | None = None
        for tape in self._tapes:
            tape.claimants.add(self)
        _ALL.add(self)

    def entries(self) -> list[Entry]:
        return [entry for tape in self._tapes for entry in tape.entries]

    def clear(self) -> None:
        self._joined = None
        for tape in self._tapes:
            tape.clear()

    def joined(self) -> torch.Tensor:
        """All gradients as one tensor. Editing it in place edits what will be pushed."""
        entries = self.entries()
        if not entries:
            return self._no_rows()
        if len(entries) == 1:
            return entries[0].gradient
        if self._joined is not None and self._joined[0] == entries:
            return self._joined[1]  # GradScaler asks several times over.
        device = entries[0].gradient.device
        joined = torch.cat([entry.gradient.to(device) for entry in entries])
        parts = joined.split([len(entry.gradient) for entry in entries])  # type: ignore[no-untyped-call]
        for entry, part in zip(entries, parts, strict=True):
            entry.gradient = part
        self._joined = entries, joined
        return joined

    def of_each_id(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The ids, with their duplicates, and a gradient for each."""
        entries = self.entries()
        if not entries:
            no_rows = self._no_rows()
            return no_rows.new_empty(0, dtype=torch.int64), no_rows
        device = entries[0].lookup.ids.device
        ids = [entry.lookup.ids.to(device) for entry in entries]
        rows = [entry.lookup.gradient_of_each_id(entry.gradient).to(device) for entry in entries]
        return (ids[0], rows[0]) if len(entries) == 1 else (torch.cat(ids), torch.cat(rows))

    def _no_rows(self) -> torch.Tensor:
        layer = self.layers[0]
        return layer.placement.new_empty((0, layer.dims[self.name]), dtype=torch.float32)


def drop_gradients(store: embank.Store) -> None:
    """Clears what every optimizer of `store` has gathered."""
    for table in list(_ALL):
        if table.layers[0].store is store:
            table.clear()


def scale_all(gradients: Iterable[torch.Tensor], factor: float | torch.Tensor) -> None:
    """Multiplies in place. A factor of 1 is skipped, unless reading it would wait for a GPU."""
    if isinstance(factor, torch.Tensor) and not factor.is_cpu:
        for gradient in gradients:
            gradient.mul_(factor.to(gradient.device))
    elif (number := float(factor)) != 1:
        for gradient in gradients:
            gradient.mul_(number)


class StandIn(torch.nn.Parameter):
    """The one "parameter" of a table's param group.

    `GradScaler` checks and unscales whatever it finds in `.grad`. Here that is made when it is
    read, so loops without a scaler pay nothing for it.
    """

    gradients: TableGradients

    def __new__(cls, layers: list[Layer], name: str) -> StandIn:
        stand_in: StandIn = super().__new__(cls, torch.empty(0))
        stand_in.gradients = TableGradients(layers, name)
        return stand_in

    @property
    def grad(self) -> torch.Tensor | None:
        # Never None: GradScaler refuses an optimizer in which it found nothing to check.
        return record_overflow_flag(self.gradients.joined(), self.gradients.overflow_flags)

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        if value is not None:
            raise TypeError(f"the gradient of table {self.gradients.name!r} can only be cleared")
        self.gradients.clear()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return StandIn, (self.gradients.layers, self.gradients.name)

    def __deepcopy__(self, memo: dict[int, Any]) -> StandIn:
        return StandIn(copy.deepcopy(self.gradients.layers, memo), self.gradients.name)
