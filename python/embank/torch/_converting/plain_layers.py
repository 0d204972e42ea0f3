"""Modules of plain torch operations, for the layers that `torch.nn` has no counterpart of.

Their shapes never depend on the values of the ids, so that exporters can follow them.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from embank.torch._feature import Feature, values_by_feature
from embank.torch._inputs import flattened, is_nested
from embank.torch._jagged import Jagged
from embank.torch._pooling import MODES


class SequenceEmbedding(nn.Embedding):
    """As `embank.torch.Embedding` with a `max_sequence_length`."""

    max_sequence_length: int
    include_last_offset: bool

    def forward(self, input: torch.Tensor, offsets: torch.Tensor | None = None) -> torch.Tensor:
        bags = _as_tensors(Jagged(input, offsets, None, self.include_last_offset), self.weight)
        return _sequences(self.weight, bags, self.max_sequence_length, self.padding_idx)


class SqrtnEmbeddingBag(nn.EmbeddingBag):
    """As `embank.torch.EmbeddingBag` with the mode "sqrtn"."""

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        bags = Jagged(input, offsets, per_sample_weights, self.include_last_offset)
        return _pooled(self.weight, _as_tensors(bags, self.weight), "sqrtn", self.padding_idx)


class PlainCollection(nn.Module):
    """As `embank.torch.EmbeddingCollection`. It has the parameter `names[table]` for each table."""

    def __init__(
        self, features: dict[str, Feature], names: dict[str, str], combiners: dict[str, str]
    ) -> None:
        super().__init__()
        self.features, self.names, self.combiners = features, names, combiners

    def forward(self, inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        values = values_by_feature(self.features, inputs)
        return {name: self._output(self.features[name], value) for name, value in values.items()}

    def _output(self, feature: Feature, value: Any) -> torch.Tensor:
        weight = getattr(self, self.names[feature.table])
        padding, length = feature.padding_idx, feature.max_sequence_length
        if not isinstance(value, Jagged):
            if length is None and feature.mode not in MODES:
                return _rows(weight, _as_tensor(value, weight), padding)
            value = Jagged(value)
        value.closed = value.closed or feature.include_last_offset
        bags = _as_tensors(value, weight)
        if length is not None:
            output = _sequences(weight, bags, length, padding)
        elif feature.mode == "none":
            return _rows(weight, bags.ids.reshape(-1), padding)
        else:
            mode = value.combiner or feature.mode or self.combiners[feature.table]
            output = _pooled(weight, bags, mode, padding)
        examples = value.bag_of_each_example
        return output if examples is None else output.index_select(0, examples)


def _as_tensor(value: Any, weight: torch.Tensor) -> Any:
    if value is None or isinstance(value, torch.Tensor):
        return value
    return torch.as_tensor(value, device=weight.device)


def _as_tensors(bags: Jagged, weight: torch.Tensor) -> Jagged:
    """The same bags as tensors. Offsets, if there are any, hold only where each bag starts."""
    ids, offsets, weights, closed = bags.ids, bags.offsets, bags.weights, bags.closed
    if is_nested(ids):
        (ids, offsets), closed = flattened(ids), True
        weights = flattened(weights)[0] if is_nested(weights) else weights
    ids, offsets, weights = (_as_tensor(each, weight) for each in (ids, offsets, weights))
    if offsets is not None:
        offsets = (offsets[:-1] if closed else offsets).long()
    return Jagged(ids.long(), offsets, weights)


def _rows(weight: torch.Tensor, ids: torch.Tensor, padding: int | None) -> torch.Tensor:
    rows = functional.embedding(ids.long(), weight)
    return rows if padding is None else rows.masked_fill((ids == padding).unsqueeze(-1), 0)


def _sequences(
    weight: torch.Tensor, bags: Jagged, length: int, padding: int | None
) -> torch.Tensor:
    if bags.offsets is None:
        ids = functional.pad(bags.ids, (0, length), value=-1)[:, :length]
    else:
        ends = torch.cat([bags.offsets[1:], torch.ones_like(bags.ids).sum().reshape(1)])
        positions = bags.offsets.unsqueeze(1) + torch.arange(length, device=weight.device)
        positions = positions.masked_fill(positions >= ends.unsqueeze(1), -1)
        ids = functional.pad(bags.ids, (0, 1), value=-1)[positions]
    gaps = ids == -1
    return _rows(weight, ids.masked_fill(gaps, 0), padding).masked_fill(gaps.unsqueeze(-1), 0)


def _pooled(weight: torch.Tensor, bags: Jagged, mode: str, padding: int | None) -> torch.Tensor:
    ids = bags.ids
    factors = (torch.ones_like(ids) if bags.weights is None else bags.weights).to(weight.dtype)
    if padding is not None:
        factors = factors.masked_fill(ids == padding, 0)
    if bags.offsets is None and ids.dim() == 1:
        ids, factors = ids.unsqueeze(1), factors.unsqueeze(1)

    def sums(ids: torch.Tensor, matrix: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
        if bags.offsets is None:
            return (functional.embedding(ids, matrix) * factors.unsqueeze(-1)).sum(1)
        return functional.embedding_bag(
            ids, matrix, bags.offsets, mode="sum", per_sample_weights=factors
        )

    total = sums(ids, weight, factors)
    if mode == "sum":
        return total
    terms = factors if mode == "mean" else factors.square()
    divisors = sums(torch.zeros_like(ids), weight.new_ones(1, 1), terms)
    is_empty = divisors == 0
    divisors = divisors.masked_fill(is_empty, 1)
    return (total / (divisors if mode == "mean" else divisors.sqrt())).masked_fill(is_empty, 0)
