"""The counterpart of `torch.nn.Embedding`."""

from typing import Any

import numpy as np
import torch

import embank
from embank.torch._inputs import copy_integers
from embank.torch._layer import Layer, never_compiled
from embank.torch._lookups import RowLookup


class Embedding(Layer):
    """Looks up a row for each id, in the table `name`, which it creates if need be.

    The id `padding_idx` reads as zeros and is never trained. Other keywords go to
    `store.create_table`.
    """

    def __init__(
        self,
        store: embank.Store,
        name: str,
        dim: int,
        *,
        padding_idx: int | None = None,
        **table_options: Any,
    ) -> None:
        super().__init__(store, name, dim, padding_idx, "mean", table_options)

    @never_compiled
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Rows of shape `input.shape + (dim,)`."""
        ids = copy_integers(input, "ids", self.table.name)
        rows, version = self._pull(ids)
        flat_ids = ids.reshape(-1)
        if self.padding_idx is None:
            lookup = RowLookup(flat_ids)
        else:
            is_padding = ids == self.padding_idx
            rows[is_padding] = 0
            kept = np.flatnonzero(~is_padding)
            lookup = RowLookup(flat_ids[kept], kept)
        return self._tensor(rows, lookup, version, input).to(self.placement.dtype)
