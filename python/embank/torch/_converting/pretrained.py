"""What torch adds to the copy of a weight matrix: tensors, ranks, and a layer's placement."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

import embank
from embank import _pretrained
from embank._layer_tables import Source
from embank.torch._inputs import padding_id, table_error
from embank.torch._layer import Layer, layers_on
from embank.torch._ranks.group import is_embedded, is_first_rank
from embank.torch._table_layer import TableLayer

LayerT = TypeVar("LayerT", bound=Layer)
TableLayerT = TypeVar("TableLayerT", bound=TableLayer)

_NO_MODEL = _pretrained.Model()


class Pretrained(_pretrained.Pretrained):
    def __init__(self, name: str, matrix: Any, *args: Any, **kwargs: Any) -> None:
        self._tensor = None
        if isinstance(matrix, torch.Tensor):
            if matrix.layout is not torch.strided or matrix.is_nested:
                raise table_error(name, "the weights must be a plain tensor, not sparse or nested")
            matrix = matrix.detach()
            # The weight of one of embank's layers is no copy, and has no size of its own.
            matrix = self._tensor = matrix if type(matrix) is torch.Tensor else matrix.clone()
        super().__init__(name, matrix, *args, **kwargs)

    def as_layer(
        self,
        kind: type[TableLayerT],
        store: Source,
        padding_idx: int | None,
        reuse: bool,
        **options: Any,
    ) -> TableLayerT:
        """Copies the matrix if its table is new, and gives a layer of this `kind` on the table."""
        padding_id(padding_idx, self.vocabulary_size, self.name)  # Before any change.
        copy_tables(store, [self], reuse=reuse)
        layer = self.open_layer(kind, store, padding_idx, **options)
        _pretrained.note_reader(store, self, layer)
        return layer

    def open_layer(
        self,
        kind: Callable[..., TableLayerT],
        store: Source,
        padding_idx: int | None,
        **options: Any,
    ) -> TableLayerT:
        """As in torch, the layer reads its padding's own row, if the table has one."""
        padding = padding_id(padding_idx, self.vocabulary_size, self.name)
        is_sequence = bool(options.get("max_sequence_length"))
        has_row = padding is not None and not is_sequence and padding in store.table(self.name)
        options = {"padding_idx": None if has_row else padding, **options, **self.options}
        layer = kind(store, self.name, self.dim, **options)
        if has_row:
            layer.padding_idx, layer._blank_padding = padding, False
        return self.match_placement(layer).requires_grad_(not self.frozen)

    def match_placement(self, layer: LayerT) -> LayerT:
        """`layer`, with the output dtype and device that torch's would have for this matrix."""
        matrix = self._tensor
        if matrix is None or not matrix.is_floating_point():
            return layer
        return layer.to(matrix.dtype) if matrix.is_meta else layer.to(matrix.device, matrix.dtype)


def copy_tables(
    store: Source,
    sources: Sequence[Pretrained],
    model: _pretrained.Model = _NO_MODEL,
    *,
    reuse: bool,
) -> None:
    in_use, follows = [], False
    if isinstance(store, embank.Store):
        in_use = [table for layer in layers_on(store) for table in layer.tables]
        follows = not (is_first_rank() or is_embedded(store))
    _pretrained.copy_tables(
        store, sources, model, reuse=reuse, leaves_to_first_rank=follows, in_use=in_use
    )
