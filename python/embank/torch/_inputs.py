"""Turns the arguments of torch's layers into the store's, as copies that the caller cannot edit."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import embank

Integers = NDArray[np.int64]
Floats = NDArray[np.float32]


def refusal(table: str, cause: str) -> Exception:
    return embank.InvalidArgumentError(f"table {table!r}: {cause}")


def copy_integers(values: Any, what: str, table: str) -> Integers:
    if isinstance(values, torch.Tensor):
        if values.is_floating_point():  # numpy has no bfloat16
            raise refusal(table, f"{what} must be integers, not {values.dtype}")
        values = values.numpy(force=True)
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise refusal(table, f"{what} must be integers, not {array.dtype}")
    return array.astype(np.int64, order="C")


def padding_id(padding_idx: int | None, vocabulary_size: int | None, table: str) -> int | None:
    """The int64 id that `padding_idx` means. Only a vocabulary has an end to count back from."""
    if padding_idx is None:
        return None
    index = operator.index(padding_idx)
    if vocabulary_size is None:
        if not -(2**63) <= index < 2**64:
            raise refusal(table, f"padding_idx {index} does not fit in 64 bits")
        return index - 2**64 if index >= 2**63 else index
    if not -vocabulary_size <= index < vocabulary_size:
        raise refusal(table, f"padding_idx {index} is outside the vocabulary of {vocabulary_size}")
    return index % vocabulary_size


@dataclass(frozen=True)
class BagInput:
    """Flat ids, with one more offset than there are bags. The weights keep their graph."""

    ids: Integers
    offsets: Integers
    weights: torch.Tensor | None

    def without(self, padding: int) -> BagInput:
        kept = np.flatnonzero(self.ids != padding)
        offsets = np.searchsorted(kept, self.offsets).astype(np.int64)
        weights = None if self.weights is None else self.weights[torch.from_numpy(kept)]
        return BagInput(self.ids[kept], offsets, weights)

    def copy_weights(self) -> Floats | None:
        if self.weights is None:
            return None
        return self.weights.detach().to("cpu", torch.float32, copy=True).numpy()


def bag_input(
    input: Any, offsets: Any, weights: Any, include_last_offset: bool, table: str
) -> BagInput:
    ids = copy_integers(input, "ids", table)
    if weights is not None:
        weights = torch.as_tensor(weights)
        if weights.shape != ids.shape:
            shapes = f"{tuple(weights.shape)}, but the ids have {ids.shape}"
            raise refusal(table, f"per_sample_weights have shape {shapes}")
        weights = weights.reshape(-1)
    if ids.ndim == 2 and offsets is None:
        bags, length = ids.shape
        return BagInput(ids.reshape(-1), np.arange(bags + 1, dtype=np.int64) * length, weights)
    if ids.ndim == 1 and offsets is not None:
        return BagInput(ids, _bounds(offsets, len(ids), include_last_offset, table), weights)
    got = f"{ids.ndim}-D ids {'without' if offsets is None else 'with'} offsets"
    raise refusal(table, f"bags are 2-D ids without offsets or 1-D ids with offsets, not {got}")


def _bounds(offsets: Any, id_count: int, include_last_offset: bool, table: str) -> Integers:
    bounds = copy_integers(offsets, "offsets", table)
    if bounds.ndim != 1:
        raise refusal(table, f"offsets must be 1-D, not {bounds.ndim}-D")
    if not include_last_offset:
        bounds = np.append(bounds, id_count)
    if not len(bounds) or bounds[0] != 0:
        raise refusal(table, "offsets must start at 0")
    if (bounds[1:] < bounds[:-1]).any():
        raise refusal(table, f"offsets must not decrease or pass the number of ids, {id_count}")
    if bounds[-1] != id_count:
        cause = f"the last offset is {bounds[-1]}, but there are {id_count} ids"
        raise refusal(table, f"with include_last_offset, {cause}")
    return bounds
