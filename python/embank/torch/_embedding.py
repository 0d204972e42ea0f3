"""The counterpart of `torch.nn.Embedding`."""

from typing import Any

import torch

import embank
from embank.torch._inputs import copy_integers
from embank.torch._layer import Layer, never_compiled, store_side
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
        device = self._output_device(input)
        ids = copy_integers(input, store_side(device), "ids", self.table.name)
        rows, version = self._pull(ids)
        if self.padding_idx is not None:
            rows.masked_fill_((ids == self.padding_idx).unsqueeze(-1), 0)
        lookup = RowLookup(ids if ids.ndim == 1 else ids.view(-1), self.padding_idx)
        return self._watched(rows.to(device, self.placement.dtype), lookup, version)
