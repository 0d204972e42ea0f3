"""What a feature makes of its ids: which rows to pull, and how to arrange them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from embank._arrays import Owner
from embank.keras._config import FeatureConfig
from embank.keras._host import Tensor
from embank.keras._layers.bags import as_bags, flat_ids


class Request(NamedTuple):
    ids: Tensor
    # From a row for each of those ids, and the table's combiner, to the output.
    arrange: Callable[[Tensor, Tensor], Tensor]


def request(feature: FeatureConfig, ids: Tensor, weights: Tensor | None, owner: Owner) -> Request:
    pooled = _is_pooled(feature, ids)
    if weights is not None and not pooled:
        raise owner.error("weights need ids that are pooled")
    if not pooled and not feature.max_sequence_length and not _is_sparse(ids):
        return _row_per_id(feature.padding_id, ids, owner)
    bags = as_bags(ids, weights, owner)
    left_out = 0 if pooled and feature.mask_zero else feature.padding_id
    if left_out is not None:
        bags = bags.where(tf.not_equal(bags.ids, left_out))
    if pooled:
        own = feature.table.combiner
        return Request(bags.ids, lambda rows, combiner: bags.pool(rows, own or combiner))
    if length := feature.max_sequence_length:
        cut = bags.where(bags.position < length)
        return Request(cut.ids, lambda rows, _: cut.spread(rows, length))
    if ids.shape.rank == 1:
        return Request(bags.ids, lambda rows, _: bags.pool(rows, "sum"))
    return Request(bags.ids, lambda rows, _: bags.spread(rows, bags.width))


def output_shape(feature: FeatureConfig, shape: Any, pooled: bool) -> tuple[int | None, ...]:
    shape = tuple(shape)
    outer = shape[:-1] if len(shape) > 1 else shape
    if feature.max_sequence_length:
        return (*outer, feature.max_sequence_length, feature.table.dim)
    return (*(outer if pooled else shape), feature.table.dim)


def output_spec(feature: FeatureConfig, ids: Tensor, dtype: str) -> Tensor:
    pooled = _is_pooled(feature, ids)
    keeps_last_axis = not pooled and not feature.max_sequence_length
    ragged = _is_ragged(ids) and (keeps_last_axis or len(ids.shape) > 2)
    shape = output_shape(feature, ids.shape, pooled)
    return keras.KerasTensor(shape, dtype, **({"ragged": True} if ragged else {}))


def mask(feature: FeatureConfig, ids: Tensor) -> Tensor | None:
    masked_id = 0 if feature.mask_zero else feature.padding_id
    if masked_id is None or _is_pooled(feature, ids):
        return None
    if _is_ragged(output_spec(feature, ids, "bool")):
        return None
    return Mask(masked_id, feature.max_sequence_length)(ids)


@keras.saving.register_keras_serializable("embank")
class Mask(keras.Operation):  # type: ignore[misc]
    """True where the output has a real id's row. A functional model keeps it as a node."""

    def __init__(self, masked_id: int, length: int, name: str | None = None) -> None:
        super().__init__(name=name)
        self.masked_id = masked_id
        self.length = length

    def call(self, ids: Tensor) -> Tensor:
        bags = as_bags(ids, None, Owner(self.name, "mask"))
        if self.length:
            bags = bags.where(bags.position < self.length)
        real = tf.cast(tf.not_equal(bags.ids, self.masked_id), tf.int32)
        spread = bags.spread(real, self.length or bags.width) > 0
        return spread if self.length or len(ids.shape) > 1 else spread[..., 0]

    def compute_output_spec(self, ids: Tensor) -> Tensor:
        shape = tuple(ids.shape)
        if self.length:
            shape = (*(shape[:-1] or shape), self.length)
        return keras.KerasTensor(shape, "bool")


def _row_per_id(padding_id: int | None, ids: Tensor, owner: Owner) -> Request:
    """The request for ids that are not pooled: the output has their shape, with a row for each."""
    values = ids.flat_values if _is_ragged(ids) else ids
    flat = flat_ids(values, owner)
    real = None if padding_id is None else tf.where(tf.not_equal(flat, padding_id))

    def arrange(rows: Tensor, _: Tensor) -> Tensor:
        dim = rows.shape[1]
        if real is not None:
            rows = tf.scatter_nd(real, rows, tf.stack([tf.size(flat, tf.int64), dim]))
        rows = tf.reshape(rows, tf.concat([tf.shape(values), [dim]], axis=0))
        rows.set_shape(values.shape.concatenate([dim]))
        return ids.with_flat_values(rows) if _is_ragged(ids) else rows

    return Request(flat if real is None else tf.gather_nd(flat, real), arrange)


def _is_pooled(feature: FeatureConfig, ids: Tensor) -> bool:
    if feature.pooled is None:
        return not feature.max_sequence_length and (_is_ragged(ids) or _is_sparse(ids))
    return feature.pooled


def _is_ragged(ids: Tensor) -> bool:
    return isinstance(ids, tf.RaggedTensor) or getattr(ids, "ragged", False)


def _is_sparse(ids: Tensor) -> bool:
    return isinstance(ids, tf.SparseTensor) or getattr(ids, "sparse", False)
