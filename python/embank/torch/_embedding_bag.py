"""The counterpart of `torch.nn.EmbeddingBag`."""

from typing import Any

import torch

import embank
from embank.torch._inputs import bag_input, refusal
from embank.torch._layer import Layer, never_compiled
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
        name = self.table.name
        bags = bag_input(input, offsets, per_sample_weights, self.include_last_offset, name)
        if self.padding_idx is not None:
            bags = bags.without(self.padding_idx)
        if bags.weights is not None and bags.weights.requires_grad and torch.is_grad_enabled():
            # A weight's gradient needs its row, which a pooled reply no longer holds.
            rows, version = self._pull(bags.ids)
            unpooled = self._tensor(rows, RowLookup(bags.ids), version, input)
            pooled = pool(unpooled, bags.weights, bags.offsets, self.mode)
        else:
            lookup = BagLookup(bags.ids, bags.offsets, bags.copy_weights(), self.mode)
            rows, version = self._pull(lookup.feature())
            pooled = self._tensor(rows, lookup, version, input)
        return pooled.to(self.placement.dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"
