"""The counterpart of `torch.nn.Embedding`."""

from __future__ import annotations

from typing import Any

import torch

from embank._layer_tables import Source
from embank.torch._converting.pretrained import Pretrained
from embank.torch._inputs import bag_input, copy_integers, sequence_length, table_error
from embank.torch._like_torch import LikeTorch
from embank.torch._parameter.dispatch import never_compiled
from embank.torch._reads import Read, read_rows, read_sequences
from embank.torch._table_layer import TableLayer


class Embedding(TableLayer, LikeTorch, torch.nn.Embedding):  # type: ignore[misc]
    """Looks up a row for each id, in the table `name`, which it creates if need be.

    The id `padding_idx` reads as zeros and is never trained. With `max_sequence_length`, the
    input is a batch of sequences, each cut to that length or padded with zeros. `sparse` changes
    nothing: gradients always are. Other keywords go to `store.create_table`. On a checkpoint, the
    layer is frozen.
    """

    def __init__(
        self,
        store: Source,
        name: str,
        dim: int,
        *,
        padding_idx: int | None = None,
        max_sequence_length: int | None = None,
        include_last_offset: bool = False,
        sparse: bool = True,
        **table_options: Any,
    ) -> None:
        length = sequence_length(max_sequence_length, name)
        super().__init__(store, name, dim, padding_idx, None, table_options)
        self.max_sequence_length = length
        self.include_last_offset = include_last_offset
        self.handles[name].blank = self.padding_idx

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls,
        store: Source,
        name: str,
        embeddings: Any,
        freeze: bool = True,
        padding_idx: int | None = None,
        *,
        max_sequence_length: int | None = None,
        include_last_offset: bool = False,
        sparse: bool = True,
        reuse: bool = False,
        **table_options: Any,
    ) -> Embedding:
        """A layer whose id i has row i of the matrix `embeddings`. As in torch, it starts frozen.

        Copying and `reuse` are as for `convert`. `padding_idx` reads its own row.
        """
        length = sequence_length(max_sequence_length, name)
        source = Pretrained(name, embeddings, None, table_options, frozen=freeze)
        options = {"max_sequence_length": length, "include_last_offset": include_last_offset}
        return source.as_layer(cls, store, padding_idx, reuse, **options)

    @never_compiled
    def forward(self, input: torch.Tensor, offsets: torch.Tensor | None = None) -> torch.Tensor:
        """Rows of shape `input.shape + (dim,)`, or `(sequences, max_sequence_length, dim)`.

        Sequences are given like bags: 2-D ids, or 1-D ids and `offsets`.
        """
        return self._forward(input, offsets)

    def _read(self, side: torch.device, input: Any, offsets: Any = None) -> Read:
        name = self.table.name
        if self.max_sequence_length is not None:
            given = bag_input(input, offsets, None, self.include_last_offset, side, name)
            return read_sequences(name, given, self.max_sequence_length, self.padding_idx)
        if offsets is not None:
            raise table_error(name, "an Embedding takes offsets only with max_sequence_length")
        ids = copy_integers(input, side, "ids", name)
        return read_rows(name, ids, self.padding_idx, self._blank_padding)
