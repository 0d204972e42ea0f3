"""How an `EmbeddingCollection` reads one of its inputs."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

import embank
from embank.torch._inputs import bag_input, copy_integers, sequence_length, table_error
from embank.torch._jagged import Jagged, as_ids_or_jagged, is_keyed_jagged_tensor, split_by_key
from embank.torch._pooling import MODES, pooling_mode
from embank.torch._reads import Read, read_bags, read_rows, read_sequences


@dataclasses.dataclass(frozen=True)
class Feature:
    """Reads the table `table`. Several features may read one.

    `mode` is "sum", "mean" or "sqrtn" to pool bags, or "none" for a row for each id. By default,
    plain ids are not pooled, and bags are pooled by the table's combiner. With
    `max_sequence_length`, each bag is instead a sequence, cut to that length or padded with zeros.
    `padding_idx` and `include_last_offset` are as for `EmbeddingBag`.
    """

    table: str
    mode: str | None = None
    padding_idx: int | None = None
    max_sequence_length: int | None = None
    include_last_offset: bool = False

    def __post_init__(self) -> None:
        if self.mode not in (None, "none", *MODES):
            cause = f"mode must be 'sum', 'mean', 'sqrtn' or 'none', not {self.mode!r}"
            raise table_error(self.table, cause)
        length = sequence_length(self.max_sequence_length, self.table)
        if length is not None and self.mode in MODES:
            cause = f"max_sequence_length means no pooling, but the mode is {self.mode!r}"
            raise table_error(self.table, cause)
        object.__setattr__(self, "max_sequence_length", length)


def values_by_feature(features: Mapping[str, Feature], inputs: Any) -> dict[str, Any]:
    """The ids or the `Jagged` of each feature that `inputs` holds, in the order of `features`."""
    if isinstance(inputs, Mapping):
        if unknown := [name for name in inputs if name not in features]:
            raise embank.InvalidArgumentError(
                f"there is no feature {unknown[0]!r}: the collection has {list(features)}"
            )
    elif is_keyed_jagged_tensor(inputs):
        inputs = split_by_key(inputs, features)  # It may feed other collections too.
    else:
        raise embank.InvalidArgumentError(
            "the inputs must be a dict by feature or a KeyedJaggedTensor, "
            f"not a {type(inputs).__name__}"
        )
    if not inputs:
        raise embank.InvalidArgumentError(f"the inputs hold none of {list(features)}")
    return {name: as_ids_or_jagged(inputs[name]) for name in features if name in inputs}


def read_feature(feature: Feature, value: Any, combiner: str, side: torch.device) -> Read:
    """`value` is ids or a `Jagged`, and `combiner` is the table's."""
    table, padding, length = feature.table, feature.padding_idx, feature.max_sequence_length
    if not isinstance(value, Jagged):
        if length is None and feature.mode not in MODES:
            return read_rows(table, copy_integers(value, side, "ids", table), padding)
        value = Jagged(value)
    pooled = length is None and feature.mode != "none"
    ids, weights = value.ids, value.weights if pooled or not value.keyed else None
    if pooled and value.offsets is None:
        ids, weights = _as_bags_of_one(ids, weights, side, table)
    closed = value.closed or feature.include_last_offset
    given = bag_input(ids, value.offsets, weights, closed, side, table)
    if length is not None:
        read = read_sequences(table, given, length, padding)
    elif pooled:
        mode = pooling_mode(value.combiner or feature.mode or combiner, table)
        read = read_bags(table, given, mode, padding)
    elif weights is not None:
        raise table_error(table, "a feature that is not pooled takes no weights")
    else:
        return read_rows(table, given.ids, padding)
    if (examples := value.bag_of_each_example) is not None:
        of_bags = read.finish or (lambda rows: rows)
        read.finish = lambda rows: of_bags(rows).index_select(0, examples.to(rows.device))
    return read


def _as_bags_of_one(ids: Any, weights: Any, side: torch.device, table: str) -> tuple[Any, Any]:
    """1-D ids without offsets are bags of one id."""
    if not isinstance(ids, torch.Tensor):
        ids = copy_integers(ids, side, "ids", table)
    if ids.ndim != 1:
        return ids, weights
    return ids.unsqueeze(1), None if weights is None else torch.as_tensor(weights).unsqueeze(-1)
