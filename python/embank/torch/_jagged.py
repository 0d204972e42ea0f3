"""The forms in which bags arrive. TorchRec's are known by their methods, so it is not imported."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import embank
from embank._gpu_arrays import holds_integers, signed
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
    has_one_id_each: bool = False  # Known only of some bags that do.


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


def split_by_key(
    batch: Any, wanted: Container[str], copy_to: torch.device | None = None
) -> dict[str, Jagged]:
    """The `wanted` features of a KeyedJaggedTensor. The host waits once for a GPU.

    With `copy_to`, their ids and offsets are int64 on that device, and the caller cannot edit them.
    """
    keys, ids, weights = list(batch.keys()), batch.values(), _optional(batch, "weights_or_none")
    if len(set(keys)) < len(keys):
        raise _malformed(f"a key occurs twice in {keys}")
    if not keys:
        return {}
    lengths = batch.lengths()
    if copy_to is not None:
        if not holds_integers(ids) or ids.ndim != 1:
            raise _malformed(f"its values must be 1-D integers, not {ids.ndim}-D {ids.dtype}")
        ids = signed(ids).to(copy_to, torch.int64, copy=True, memory_format=torch.contiguous_format)
        lengths = lengths.to(copy_to)
    strides = batch.stride_per_key() if _optional(batch, "variable_stride_per_key") else None
    offsets, counts, singles = _offsets_by_key(lengths.reshape(-1), len(keys), strides)
    if sum(counts) != len(ids):
        raise _malformed(f"its lengths add up to {sum(counts)}, but it has {len(ids)} values")
    if min(counts) < 0:
        raise _malformed("a length is negative")
    if weights is not None and len(weights) != len(ids):
        raise _malformed(f"it has {len(weights)} weights for {len(ids)} values")
    inverse = _optional(batch, "inverse_indices_or_none")
    examples = {} if inverse is None else dict(zip(*inverse, strict=True))
    ids_by_key = ids.split(counts)
    weights_by_key = [None] * len(keys) if weights is None else weights.split(counts)
    return {
        key: Jagged(
            ids_by_key[k],
            offsets[k],
            weights_by_key[k],
            closed=True,
            keyed=True,
            bag_of_each_example=examples.get(key),
            has_one_id_each=bool(singles[k]),
        )
        for k, key in enumerate(keys)
        if key in wanted
    }


def _offsets_by_key(
    lengths: torch.Tensor, keys: int, strides: list[int] | None
) -> tuple[Sequence[torch.Tensor], list[int], list[int]]:
    """For each key: its offsets, its number of ids, and 1 if each bag is known to have one id.

    `strides` are the keys' numbers of bags, if those differ.
    """
    if len(lengths) % keys if strides is None else sum(strides) != len(lengths):
        raise _malformed(f"its {len(lengths)} lengths do not divide among its {keys} keys")
    if strides is None:
        lengths = lengths.view(keys, len(lengths) // keys)
        lines = torch.constant_pad_nd(lengths.cumsum(1), (1, 0))
        counts, singles = torch.stack([lines[:, -1], (lengths == 1).all(1)]).tolist()
        return lines.unbind(), counts, singles
    offsets = [offsets_of(part) for part in lengths.split_with_sizes(strides)]
    return offsets, torch.stack([each[-1] for each in offsets]).tolist(), [0] * keys


def _has_axes(first: Any, value: tuple[Any, ...] | list[Any]) -> bool:
    """Tells (ids, offsets) from a plain list of two or three ids, or of lines of them."""
    return getattr(first, "ndim", 0) > 0 or (isinstance(value, tuple) and isinstance(first, list))


def _is_jagged_tensor(value: Any) -> bool:
    return callable(getattr(value, "lengths", None)) and callable(getattr(value, "values", None))


def _optional(value: Any, method: str) -> Any:
    return getattr(value, method)() if hasattr(value, method) else None


def _malformed(cause: str) -> Exception:
    return embank.InvalidArgumentError(f"the KeyedJaggedTensor is malformed: {cause}")
