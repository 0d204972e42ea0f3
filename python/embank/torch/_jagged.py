"""The forms in which bags arrive. TorchRec's are known by their methods, so it is not imported."""

import itertools
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import torch

import embank
from embank.torch._inputs import offsets_of


@dataclass(slots=True)
class Jagged:
    """Bags as the caller gave them: not yet copied or checked."""

    ids: Any
    offsets: Any = None
    weights: Any = None
    closed: bool = False  # The offsets are known to end with the number of ids.
    combiner: str | None = None
    keyed: bool = False  # From TorchRec, which has weights for all features or for none.
    bag_of_each_example: torch.Tensor | None = None  # Set if TorchRec deduplicated the bags.


def as_ids_or_jagged(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return Jagged(value) if value.is_nested else value
    if isinstance(value, embank.Bags):
        return Jagged(value.ids, value.offsets, value.weights, True, value.combiner)
    # A DataLoader turns a tuple into a list.
    if isinstance(value, tuple | list) and 2 <= len(value) <= 3 and _has_axes(value[0], value):
        return Jagged(*value)
    if _is_jagged_tensor(value):
        weights = _optional(value, "weights_or_none")
        return Jagged(value.values(), offsets_of(value.lengths()), weights, True, keyed=True)
    return value


def is_keyed_jagged_tensor(value: Any) -> bool:
    return _is_jagged_tensor(value) and hasattr(value, "keys")


def split_by_key(batch: Any, wanted: Container[str]) -> dict[str, Jagged]:
    """The `wanted` features of a KeyedJaggedTensor. The host waits once for a GPU."""
    keys, ids, weights = list(batch.keys()), batch.values(), _optional(batch, "weights_or_none")
    offsets = offsets_of(batch.lengths())
    bags = len(offsets) - 1
    variable = _optional(batch, "variable_stride_per_key")
    strides = batch.stride_per_key() if variable else [bags // max(len(keys), 1)] * len(keys)
    firsts = [0, *itertools.accumulate(strides)]
    if firsts[-1] != bags:
        raise _malformed(f"its {bags} lengths do not divide among its {len(keys)} keys")
    starts = offsets[firsts].tolist()
    if starts[-1] != len(ids):
        raise _malformed(f"its lengths add up to {starts[-1]}, but it has {len(ids)} values")
    if len(set(keys)) < len(keys):
        raise _malformed(f"a key occurs twice in {keys}")
    inverse = _optional(batch, "inverse_indices_or_none")
    examples = {} if inverse is None else dict(zip(*inverse, strict=True))
    features = {}
    for k, key in enumerate(keys):
        if key in wanted:
            part = slice(starts[k], starts[k + 1])
            features[key] = Jagged(
                ids[part],
                offsets[firsts[k] : firsts[k + 1] + 1] - starts[k],
                None if weights is None else weights[part],
                closed=True,
                keyed=True,
                bag_of_each_example=examples.get(key),
            )
    return features


def _has_axes(first: Any, value: tuple[Any, ...] | list[Any]) -> bool:
    """Tells (ids, offsets) from a plain list of two or three ids, or of lines of them."""
    return getattr(first, "ndim", 0) > 0 or (isinstance(value, tuple) and isinstance(first, list))


def _is_jagged_tensor(value: Any) -> bool:
    return callable(getattr(value, "lengths", None)) and callable(getattr(value, "values", None))


def _optional(value: Any, method: str) -> Any:
    return getattr(value, method)() if hasattr(value, method) else None


def _malformed(cause: str) -> Exception:
    return embank.InvalidArgumentError(f"the KeyedJaggedTensor is malformed: {cause}")
