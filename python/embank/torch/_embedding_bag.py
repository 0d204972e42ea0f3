"""The counterpart of `torch.nn.EmbeddingBag`."""

from __future__ import annotations

from typing import Any

import torch

from embank._layer_tables import Source
from embank.torch._converting.pretrained import Pretrained
from embank.torch._inputs import bag_input
from embank.torch._like_torch import LikeTorch
from embank.torch._parameter.dispatch import never_compiled
from embank.torch._pooling import pooling_mode
from embank.torch._reads import Read, read_bags
from embank.torch._table_layer import TableLayer


class EmbeddingBag(TableLayer, LikeTorch, torch.nn.EmbeddingBag):  # type: ignore[misc]
    """Pools the rows of each bag of ids, in the table `name`, which it creates if need be.

    `mode` is "sum", "mean" or "sqrtn"; it defaults to the `combiner` keyword, or else "mean".
    The id `padding_idx` is left out of its bag. `sparse` changes nothing: gradients always are.
    Other keywords go to `store.create_table`. On a checkpoint, the layer is frozen.
    """

    def __init__(
        self,
        store: Source,
        name: str,
        dim: int,
        *,
        mode: str | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        sparse: bool = True,
        **table_options: Any,
    ) -> None:
        mode = _mode(mode, name, table_options)
        super().__init__(store, name, dim, padding_idx, mode, table_options)
        self.mode = mode
        self.include_last_offset = include_last_offset

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls,
        store: Source,
        name: str,
        embeddings: Any,
        freeze: bool = True,
        *,
        mode: str | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        sparse: bool = True,
        reuse: bool = False,
        **table_options: Any,
    ) -> EmbeddingBag:
        """A layer whose id i has row i of the matrix `embeddings`. As in torch, it starts frozen.

        Copying and `reuse` are as for `convert`.
        """
        mode = _mode(mode, name, table_options)
        source = Pretrained(name, embeddings, mode, table_options, frozen=freeze)
        options = {"mode": mode, "include_last_offset": include_last_offset}
        return source.as_layer(cls, store, padding_idx, reuse, **options)

    @never_compiled
    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """One row for each line of a 2-D `input`, or for each bag that `offsets` starts."""
        return self._forward(input, offsets, per_sample_weights)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"

    def _read(
        self, side: torch.device, input: Any, offsets: Any = None, per_sample_weights: Any = None
    ) -> Read:
        name = self.table.name
        given = bag_input(input, offsets, per_sample_weights, self.include_last_offset, side, name)
        return read_bags(name, given, self.mode, self.padding_idx)


def _mode(mode: str | None, name: str, table_options: dict[str, Any]) -> str:
    return pooling_mode((table_options.get("combiner") or "mean") if mode is None else mode, name)
