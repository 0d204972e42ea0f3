"""One view of dense, ragged and sparse ids: as bags along their last axis."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from embank._arrays import Ids, Owner
from embank.keras._config import COMBINERS
from embank.keras._host import Tensor, on_host

_SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}


class Bags(NamedTuple):
    """Entry i has the id `ids[i]`, and lies in bag `bag[i]` at `position[i]`."""

    ids: Tensor
    weights: Tensor | None
    bag: Tensor
    position: Tensor
    count: Tensor
    width: Tensor | None
    unflatten: Callable[[Tensor], Tensor]  # From one item a bag to the ids' outer axes.

    def where(self, keep: Tensor) -> "Bags":
        kept = tf.where(keep)[:, 0]
        return self._replace(
            ids=tf.gather(self.ids, kept),
            weights=None if self.weights is None else tf.gather(self.weights, kept),
            bag=tf.gather(self.bag, kept),
            position=tf.gather(self.position, kept),
        )

    def pool(self, rows: Tensor, combiner: str | Tensor) -> Tensor:
        """`combiner` is a name, or an index into COMBINERS that is known only when a graph runs."""
        weights = tf.ones_like(self.ids, rows.dtype) if self.weights is None else self.weights
        pooled = self._sum(rows if self.weights is None else rows * weights[:, None])
        if isinstance(combiner, str):
            if combiner == "sum":
                return self.unflatten(pooled)
            combiner = COMBINERS.index(combiner)
        is_sum, is_sqrtn = (tf.equal(combiner, COMBINERS.index(name)) for name in ("sum", "sqrtn"))
        totals = self._sum(tf.where(is_sqrtn, tf.square(weights), weights))[:, None]
        totals = tf.where(is_sum, 1.0, totals)
        # Masking only the quotient, or only the root, would leave a NaN in its gradient.
        usable = tf.not_equal(totals, 0)
        totals = tf.where(usable, totals, 1.0)
        pooled /= tf.where(is_sqrtn, tf.sqrt(tf.where(is_sqrtn, totals, 1.0)), totals)
        return self.unflatten(pooled * tf.cast(usable, rows.dtype))

    def spread(self, values: Tensor, width: Tensor) -> Tensor:
        """Each entry's value at its position, and zeros elsewhere."""
        inner = values.shape[1:].as_list()
        shape = tf.stack([self.count, tf.cast(width, tf.int64), *inner])
        spread = tf.scatter_nd(tf.stack([self.bag, self.position], axis=1), values, shape)
        return self.unflatten(tf.ensure_shape(spread, [None, tf.get_static_value(width), *inner]))

    def _sum(self, values: Tensor) -> Tensor:
        return tf.math.unsorted_segment_sum(values, self.bag, self.count)


def as_bags(ids: Tensor, weights: Tensor | None, owner: Owner) -> Bags:
    if ids.shape.rank is None:
        raise owner.error("the number of axes of the ids must be known")
    if weights is not None:
        _check_layout(ids, weights, owner)
        weights = tf.cast(tf.reshape(_values(weights), [-1]), tf.float32)
    flat = flat_ids(_values(ids), owner)
    if isinstance(ids, tf.SparseTensor):
        return _of_sparse(ids, flat, weights)
    if not isinstance(ids, tf.RaggedTensor):
        return _of_dense(ids, flat, weights)
    if ids.flat_values.shape.rank > 1:
        inner = _of_dense(ids.flat_values, flat, weights)
        return inner._replace(unflatten=lambda items: ids.with_flat_values(inner.unflatten(items)))
    return _of_ragged(ids, flat, weights)


def flat_ids(ids: Tensor, owner: Owner) -> Tensor:
    """int64, with one axis. uint64 keeps its bit pattern."""
    flat = tf.reshape(ids, [-1])
    if flat.dtype == tf.uint64:
        return tf.bitcast(flat, tf.int64)
    if flat.dtype.is_integer:
        return tf.cast(flat, tf.int64)
    if not flat.dtype.is_floating:
        hint = "; embank.hash_ids makes ids of texts" if flat.dtype == tf.string else ""
        raise owner.error(f"ids must be integers, not {flat.dtype.name}{hint}")
    dtype = flat.dtype.name
    limit = 2 ** _SIGNIFICANT_BITS.get(dtype, 0)

    # keras.Input is float32 unless told otherwise, so many working models have such ids.
    def exactly(values: Any) -> list[Ids]:
        doubtful = ~((np.abs(values) < limit) & (values == np.rint(values)))
        if doubtful.any():
            raise owner.error(
                f"ids of {dtype} must be whole numbers below {limit}, and {values[doubtful][0]} "
                'is not. Keep ids as integers, as with keras.Input(..., dtype="int64")'
            )
        return [values.astype(np.int64)]

    (whole,) = on_host(exactly, [tf.cast(tf.stop_gradient(flat), tf.float64)], [tf.int64])
    return tf.ensure_shape(whole, [None])


def _values(tensor: Tensor) -> Tensor:
    if isinstance(tensor, tf.RaggedTensor):
        return tensor.flat_values
    return tensor.values if isinstance(tensor, tf.SparseTensor) else tensor


def _layout(tensor: Tensor) -> tuple[str, list[Tensor]]:
    shape = tf.shape(_values(tensor))
    if isinstance(tensor, tf.RaggedTensor):
        return "ragged", [shape, *tensor.nested_row_splits]
    if isinstance(tensor, tf.SparseTensor):
        return "sparse", [shape, tensor.indices]
    return "dense", [shape]


def _check_layout(ids: Tensor, weights: Tensor, owner: Owner) -> None:
    (kind, parts), (weights_kind, weights_parts) = _layout(ids), _layout(weights)
    if kind != weights_kind:
        raise owner.error(f"{kind} ids need {kind} weights, not {weights_kind} ones")

    def compare(*arrays: Any) -> list[np.bool_]:
        ours, theirs = arrays[: len(parts)], arrays[len(parts) :]
        if len(ours) != len(theirs) or not all(map(np.array_equal, ours, theirs)):
            raise owner.error("the weights must be laid out like the ids, with one for each id")
        return [np.True_]

    on_host(compare, [*parts, *weights_parts], [tf.bool])


def _unflatten_to(outer: Tensor, known: Any) -> Callable[[Tensor], Tensor]:
    def unflatten(items: Tensor) -> Tensor:
        shape = tf.concat([outer, tf.shape(items, tf.int64)[1:]], axis=0)
        return tf.ensure_shape(tf.reshape(items, shape), known.concatenate(items.shape[1:]))

    return unflatten


def _of_dense(ids: Tensor, flat: Tensor, weights: Tensor | None) -> Bags:
    if ids.shape.rank < 2:  # A bag for each id, never one across the batch.
        ids = ids[..., None]
    shape = tf.shape(ids, tf.int64)
    width = shape[-1] if ids.shape[-1] is None else tf.constant(ids.shape[-1], tf.int64)
    entries, divisor = tf.range(tf.size(flat, tf.int64)), tf.maximum(width, 1)
    unflatten = _unflatten_to(shape[:-1], ids.shape[:-1])
    count = tf.reduce_prod(shape[:-1])
    return Bags(flat, weights, entries // divisor, entries % divisor, count, width, unflatten)


def _of_sparse(ids: Tensor, flat: Tensor, weights: Tensor | None) -> Bags:
    known = ids.shape
    if known.rank < 2:
        ids, known = tf.sparse.expand_dims(ids, -1), known.concatenate([1])
    outer = ids.dense_shape[:-1]
    strides = tf.math.cumprod(outer, exclusive=True, reverse=True)
    bag = tf.reduce_sum(ids.indices[:, :-1] * strides, axis=1)
    width = ids.dense_shape[-1] if known[-1] is None else tf.constant(known[-1], tf.int64)
    unflatten = _unflatten_to(outer, known[:-1])
    return Bags(flat, weights, bag, ids.indices[:, -1], tf.reduce_prod(outer), width, unflatten)


def _of_ragged(ids: Tensor, flat: Tensor, weights: Tensor | None) -> Bags:
    *outer, splits = ids.nested_row_splits
    splits = tf.cast(splits, tf.int64)
    bag = tf.ragged.row_splits_to_segment_ids(splits)
    position = tf.range(tf.size(flat, tf.int64)) - tf.gather(splits, bag)

    def unflatten(items: Tensor) -> Tensor:
        return tf.RaggedTensor.from_nested_row_splits(items, outer, validate=False)

    return Bags(flat, weights, bag, position, tf.size(splits, tf.int64) - 1, None, unflatten)
