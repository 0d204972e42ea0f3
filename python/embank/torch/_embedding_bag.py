"""The counterpart of `torch.nn.EmbeddingBag`."""

from typing import Any

import torch

import embank
from embank.torch._inputs import bag_input, refusal
from embank.torch._layer import Layer, never_compiled, store_side
from embank.torch._lookups import BagLookup, RowLookup
from embank.torch._pooling import MODES, pool


class EmbeddingBag(Layer):
    """Pools the rows of each bag of ids, in the table `name`, which it creates if need be.

    `mode` is "sum", "mean" or "sqrtn"; it defaults to the `combiner` keyword, or else "mean".
    The id `padding_idx` is left out of its bag. Other keywords go to `store.create_table`.
    """

    def __init__(
        self,
        store: embank.Store,
        name: str,
        dim: int,
        *,
        mode: str | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        **table_options: Any,
    ) -> None:
        if mode is None:
            mode = table_options.get("combiner", "mean")
        if mode not in MODES:
            raise refusal(name, f"mode must be 'sum', 'mean' or 'sqrtn', not {mode!r}")
        super().__init__(store, name, dim, padding_idx, mode, table_options)
        self.mode = mode
        self.include_last_offset = include_last_offset

    @never_compiled
    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """One row for each line of a 2-D `input`, or for each bag that `offsets` starts."""
        name, device, dtype = self.table.name, self._output_device(input), self.placement.dtype
        given = bag_input(
            input, offsets, per_sample_weights, self.include_last_offset, store_side(device), name
        )
        learned = (
            given.weights is not None and given.weights.requires_grad and torch.is_grad_enabled()
        )
        # The store checks offsets where they are, but only those that reach it as they were given.
        if offsets is not None and (learned or self.padding_idx is not None):
            given.check_offsets(name)
        bags = given if self.padding_idx is None else given.without(self.padding_idx)
        if learned and bags.weights is not None:
            # A weight's gradient needs its row, which a pooled reply no longer holds.
            rows, version = self._pull(bags.ids)
            unpooled = self._watched(rows.to(device), RowLookup(bags.ids), version)
            return pool(unpooled, bags.weights, bags.offsets, self.mode).to(dtype)
        lookup = BagLookup(bags.ids, bags.offsets, bags.copy_weights(), self.mode)
        try:
            rows, version = self._pull(lookup.feature())
        except embank.InvalidArgumentError:
            given.check_offsets(name)  # Names a fault in the terms of this layer's arguments.
            raise
        return self._watched(rows.to(device, dtype), lookup, version)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"
