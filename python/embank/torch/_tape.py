"""Catches the gradients of pulled rows during `backward`, and keeps them until the step."""

from __future__ import annotations

import warnings
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from embank.torch._lookups import Lookup

# Enough for a script that calls backward before it makes its Optimizer.
MAX_UNCLAIMED_LOOKUPS = 64


@dataclass
class Entry:
    lookup: Lookup
    version: int
    gradient: torch.Tensor  # float32, contiguous, 2-D, and shared with nobody


class Tape:
    """One layer's gradients since the last step. A copy or a pickle of it starts empty."""

    def __init__(self, table: str) -> None:
        self.entries: list[Entry] = []
        self.claimants: weakref.WeakSet[object] = weakref.WeakSet()
        self._table = table
        self._abandoned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Tape, (self._table,)

    def watch(self, rows: torch.Tensor, lookup: Lookup, version: int) -> torch.Tensor:
        """`rows` as a tensor whose gradient ends up on this tape."""
        # Autograd runs a function's backward only if one of its inputs wants a gradient. Backward
        # runs on the forward's stream, and the caller then waits only for the streams of leaves,
        # so this leaf must be on the device of the rows.
        anchor = torch.empty(0, device=rows.device, requires_grad=True)
        # An input that came back as the output would be a view, and could not be edited in place.
        watched: torch.Tensor = _Watch.apply(anchor, [rows], self, lookup, version)
        return watched

    def record(self, lookup: Lookup, version: int, gradient: torch.Tensor) -> None:
        if not self.claimants and (self._abandoned or len(self.entries) >= MAX_UNCLAIMED_LOOKUPS):
            self._abandon()
            return
        pushed, owned = lookup.to_push(gradient.detach())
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


class _Watch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        anchor: torch.Tensor,
        rows: list[torch.Tensor],
        tape: Tape,
        lookup: Lookup,
        version: int,
    ) -> torch.Tensor:
        ctx.tape, ctx.lookup, ctx.version = tape, lookup, version
        return rows[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, ...]:
        ctx.tape.record(ctx.lookup, ctx.version, gradient)
        return (None,) * 5
