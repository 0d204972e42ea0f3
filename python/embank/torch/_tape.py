"""Catches the gradients of pulled rows during `backward`, and keeps them until the step."""

import warnings
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from embank.torch._lookups import Lookup

# Enough for a script that calls backward before it makes its Optimizer.
MAX_UNCLAIMED_LOOKUPS = 64


@dataclass(slots=True, eq=False)
class Entry:
    lookup: Lookup
    version: int
    gradient: torch.Tensor  # A contiguous float32 matrix that nothing else refers to.


class Tape:
    """A layer's gradients for one table since the last step. A copy or a pickle starts empty."""

    def __init__(self, table: str) -> None:
        self.entries: list[Entry] = []
        self.claimants: weakref.WeakSet[object] = weakref.WeakSet()
        self._table = table
        self._abandoned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Tape, (self._table,)

    def record(self, lookup: Lookup, version: int, gradient: torch.Tensor) -> None:
        if not self.claimants and (self._abandoned or len(self.entries) >= MAX_UNCLAIMED_LOOKUPS):
            self._abandon()
            return
        pushed, owned = lookup.to_push(gradient.detach() if gradient.requires_grad else gradient)
        self.entries.append(Entry(pushed, version, owned))

    def clear(self) -> None:
        self.entries = []

    def _abandon(self) -> None:
        self.clear()
        if not self._abandoned:
            self._abandoned = True
            warnings.warn(
                f"table {self._table!r} is not being trained: its layer has no "
                "embank.torch.Optimizer, so its gradients are dropped. Make one, or freeze the "
                "layer with layer.requires_grad_(False).",
                RuntimeWarning,
                stacklevel=1,
            )


def watch(
    rows: list[torch.Tensor], sources: list[tuple[Tape, Lookup]], version: int
) -> Sequence[torch.Tensor]:
    """`rows`, all on one device, as tensors whose gradients end up on the tapes of `sources`."""
    # Autograd runs a function's backward only if one of its inputs wants a gradient. Backward
    # runs on the forward's stream, and the caller then waits only for the streams of leaves,
    # so this leaf must be on the device of the rows.
    anchor = torch.empty(0, device=rows[0].device, requires_grad=True)
    # An input that came back as an output would be a view, and could not be edited in place.
    watched: Sequence[torch.Tensor] = _Watch.apply(anchor, rows, sources, version)
    return watched


class _Watch(torch.autograd.Function):
    """One node of the graph for a whole pull."""

    @staticmethod
    def forward(
        ctx: Any,
        anchor: torch.Tensor,
        rows: list[torch.Tensor],
        sources: list[tuple[Tape, Lookup]],
        version: int,
    ) -> tuple[torch.Tensor, ...]:
        ctx.sources, ctx.version = sources, version
        ctx.set_materialize_grads(False)  # Zeros would be an update, under momentum or decay.
        return tuple(rows)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[None, ...]:
        for (tape, lookup), gradient in zip(ctx.sources, gradients, strict=True):
            if gradient is not None:
                tape.record(lookup, ctx.version, gradient)
        return (None,) * 4
