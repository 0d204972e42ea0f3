"""Copies a model into one that holds its rows itself, and needs no store."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from embank._layer_tables import reader_of
from embank.torch._collection import EmbeddingCollection
from embank.torch._converting import subclasses, torchrec
from embank.torch._converting.plain_layers import (
    PlainCollection,
    SequenceEmbedding,
    SqrtnEmbeddingBag,
)
from embank.torch._embedding import Embedding
from embank.torch._inputs import table_error
from embank.torch._layer import Layer, layers_of
from embank.torch._parameter.handle import TableHandle

_PART_NUMBERS = 1 << 20


def to_torch(model: nn.Module) -> Any:
    """A copy of `model` with plain `nn.Embedding` and `nn.EmbeddingBag` layers that hold the rows.

    Ties, freezing, devices and dtypes are kept, and `model` stays as it is. Collections, sequences
    and the mode "sqrtn" become modules of plain torch operations. Each table needs a
    `vocabulary_size`, and must fit in memory.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"to_torch takes a torch.nn.Module, not a {type(model).__name__}")
    layers = layers_of(model)
    weights = _Weights(layers)
    # deepcopy takes what its memo has for an object in place of a copy.
    memo: dict[int, Any] = {}
    for module in [*layers, *model.modules()]:
        for handle in module._parameters.values():
            if type(handle) is TableHandle and id(handle) not in memo:
                memo[id(handle)] = weights.of(handle, handle.blank)
    memo |= {id(layer): _counterpart(layer, weights) for layer in layers}
    for layer in layers:
        _copy_own_parts(layer, memo)
    plain = copy.deepcopy(model, memo)
    for module in plain.modules():
        _remove_embanks_hooks(module)
    torchrec.restore(plain)
    return plain


class _Weights:
    """One parameter for all who read a table alike, so that they stay tied."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        self._paddings: dict[tuple[int, str], set[int | None]] = {}
        self._heights: dict[tuple[int, str], int | None] = {}
        self._parameters: dict[tuple[Any, ...], nn.Parameter] = {}
        for layer in layers:
            for table, paddings in layer._paddings().items():
                key = id(layer.store), table
                self._paddings.setdefault(key, set()).update(paddings)
                self._heights[key] = self._heights.get(key) or vars(layer).get("_converted_rows")

    def of(self, handle: TableHandle, blank: int | None = None) -> nn.Parameter:
        """The row `blank` is zeros, and so is one that is padding to all layers on the table."""
        table = id(handle.source), handle.table
        if len(paddings := self._paddings.get(table, set())) == 1:
            (blank,) = paddings
        key = table, blank, handle.empty.dtype, handle.empty.device, handle.requires_grad
        if key not in self._parameters:
            with torch.inference_mode(False):
                matrix = _matrix(handle, self._heights.get(table))
                if blank is not None:
                    matrix[blank] = 0
                self._parameters[key] = nn.Parameter(matrix, handle.requires_grad)
        return self._parameters[key]


def _matrix(handle: TableHandle, converted_rows: int | None) -> torch.Tensor:
    handle.rows_view.check()
    reader_of(handle.source).flush()
    rows = handle.source.table(handle.table)
    if (height := rows.spec.vocabulary_size or converted_rows) is None:
        raise table_error(
            handle.table,
            "it has no vocabulary_size, so no matrix can hold its rows. Give it one with "
            "table.alter(vocabulary_size=...), or keep its ids with embank.export_checkpoint",
        )
    matrix = handle.empty.new_empty((height, handle.empty.shape[1]))
    count = max(_PART_NUMBERS // matrix.shape[1], 1)
    for start in range(0, height, count):
        ids = np.arange(start, min(start + count, height))
        matrix[start : start + count] = torch.from_numpy(rows.pull(ids))
    return matrix


def _counterpart(layer: Any, weights: _Weights) -> nn.Module:
    if isinstance(layer, EmbeddingCollection):
        combiners = {name: table.spec.combiner for name, table in layer.tables.items()}
        collection = PlainCollection(dict(layer.features), dict(layer._parameter_names), combiners)
        for table, name in collection.names.items():
            collection.register_parameter(name, weights.of(layer.handles[table]))
        return collection
    handle = layer.handles[layer.table.name]
    options = {"padding_idx": layer.padding_idx, "sparse": layer.sparse}
    kind: Any = SqrtnEmbeddingBag if getattr(layer, "mode", None) == "sqrtn" else nn.EmbeddingBag
    if not isinstance(layer, Embedding):
        weight = weights.of(handle)
        options |= {"mode": layer.mode, "include_last_offset": layer.include_last_offset}
    elif layer.max_sequence_length is not None:
        kind, weight = SequenceEmbedding, weights.of(handle)
    else:
        kind = nn.Embedding
        weight = weights.of(handle, layer.padding_idx if layer._blank_padding else None)
    plain: nn.Module = kind(*weight.shape, _weight=weight, **options)
    plain.weight = weight
    if kind is SequenceEmbedding:
        vars(plain)["max_sequence_length"] = layer.max_sequence_length
        vars(plain)["include_last_offset"] = layer.include_last_offset
    plain.__class__ = subclasses.original_class(layer) or kind
    return plain


def _copy_own_parts(layer: Layer, memo: dict[int, Any]) -> None:
    """Copies the layer's hooks and mode, and what a converted subclass had brought along."""
    plain = memo[id(layer)]
    state = {name: vars(layer)[name] for name in subclasses.MODULE_STATE}
    own = set(layer._parameter_names.values())
    state["_parameters"] = {k: v for k, v in layer._parameters.items() if k not in own}
    state = copy.deepcopy(state | subclasses.own_parts(layer), memo)
    state["_parameters"] = {**plain._parameters, **state["_parameters"]}
    vars(plain).update(state)


def _remove_embanks_hooks(module: nn.Module) -> None:
    """A layer, and any module that is tied to one, has hooks that keep a table out of its state."""
    for name in [name for name in vars(module) if name.startswith("_embank_")]:
        del vars(module)[name]
    for hooks in (vars(module).get(name) for name in subclasses.MODULE_STATE if "hooks" in name):
        for key, hook in list(hooks.items()) if isinstance(hooks, dict) else ():
            if str(getattr(getattr(hook, "hook", hook), "__module__", "")).startswith("embank."):
                del hooks[key]  # type: ignore[union-attr]
