"""Turns the arguments of torch's layers into the store's, as copies that the caller cannot edit."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import torch

from embank._arrays import Owner, as_count, as_ids
from embank._gpu_arrays import holds_integers, signed


def table_error(table: str, cause: str) -> Exception:
    return Owner(table).error(cause)


def copy_integers(values: Any, device: torch.device, what: str, table: str) -> torch.Tensor:
    if not isinstance(values, torch.Tensor):
        return torch.from_numpy(as_ids(values, Owner(table), what).copy()).to(device)
    if values.layout is not torch.strided or values.is_nested:
        raise table_error(table, f"{what} must be a plain tensor, not a sparse or nested one")
    if values.dtype is torch.int64 and values.device == device and values.is_contiguous():
        return values.clone()  # The usual case, in a third of the time.
    if not holds_integers(values):
        raise table_error(table, f"{what} must be integers, not {values.dtype}")
    return signed(values).to(device, torch.int64, copy=True, memory_format=torch.contiguous_format)


def unpadded_positions(ids: torch.Tensor, padding: int) -> torch.Tensor:
    """The indexes of the ids that are not padding. On a GPU this synchronises with the host."""
    return (ids != padding).nonzero().view(-1)


def padding_id(padding_idx: int | None, vocabulary_size: int | None, table: str) -> int | None:
    """The int64 id that `padding_idx` means. Only a vocabulary has an end to count back from."""
    if padding_idx is None:
        return None
    index = operator.index(padding_idx)
    if vocabulary_size is None:
        if not -(2**63) <= index < 2**64:
            raise table_error(table, f"padding_idx {index} does not fit in 64 bits")
        return index - 2**64 if index >= 2**63 else index
    if not -vocabulary_size <= index < vocabulary_size:
        raise table_error(
            table, f"padding_idx {index} is outside the vocabulary of {vocabulary_size}"
        )
    return index % vocabulary_size


def sequence_length(length: int | None, table: str) -> int | None:
    """None for a feature that is no sequence, which TensorFlow's configs write as 0."""
    if length is None:
        return None
    return as_count(length, f"table {table!r}: max_sequence_length") or None


@dataclass(slots=True)
class BagInput:
    """Flat ids, with one more offset than there are bags. The weights keep their graph."""

    ids: torch.Tensor
    offsets: torch.Tensor
    weights: torch.Tensor | None
    regular: bool = False  # The offsets were made here, and need no check.

    def without(self, padding: int) -> BagInput:
        kept = unpadded_positions(self.ids, padding)
        weights = None if self.weights is None else self.weights.index_select(0, kept)
        offsets = torch.searchsorted(kept, self.offsets)
        return BagInput(self.ids.index_select(0, kept), offsets, weights)

    def check_offsets(self, table: str) -> None:
        """Reads the offsets on the host, and so synchronises with a GPU."""
        if self.regular:
            return
        bounds, id_count = self.offsets.numpy(force=True), len(self.ids)
        if not len(bounds) or bounds[0] != 0:
            raise table_error(table, "offsets must start at 0") from None
        if (bounds[1:] < bounds[:-1]).any():
            cause = f"offsets must not decrease or pass the number of ids, {id_count}"
            raise table_error(table, cause) from None
        if bounds[-1] != id_count:
            cause = f"the last offset is {bounds[-1]}, but there are {id_count} ids"
            raise table_error(table, cause) from None


def offsets_of(lengths: torch.Tensor) -> torch.Tensor:
    return torch.constant_pad_nd(lengths.reshape(-1).cumsum(0), (1, 0))


def is_nested(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_nested


def flattened(nested: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The values of a nested tensor, and the offsets of its parts."""
    if nested.layout is not torch.strided and nested.lengths() is None:  # It has no holes.
        return nested.values(), nested.offsets()
    parts = nested.unbind()
    return torch.cat(parts), offsets_of(torch.tensor([len(part) for part in parts]))


def bag_input(
    input: Any,
    offsets: Any,
    weights: Any,
    include_last_offset: bool,
    device: torch.device,
    table: str,
) -> BagInput:
    """Flattens the arguments of an EmbeddingBag. It does not check the values of `offsets`."""
    if is_nested(input) and input.ndim == 2 and offsets is None:
        input, offsets = flattened(input)
        weights = flattened(weights)[0] if is_nested(weights) else weights
        include_last_offset = True
    ids = copy_integers(input, device, "ids", table)
    if weights is not None:
        weights = torch.as_tensor(weights)
        if weights.shape != ids.shape:
            shapes = f"{tuple(weights.shape)}, but the ids have {tuple(ids.shape)}"
            raise table_error(table, f"per_sample_weights have shape {shapes}")
        weights = weights.reshape(-1).to(device)
    if ids.ndim == 2 and offsets is None:
        bags, length = ids.shape
        bounds = torch.arange(bags + 1, device=device).mul_(length)
        return BagInput(ids.view(-1), bounds, weights, regular=True)
    if ids.ndim == 1 and offsets is not None:
        bounds = copy_integers(offsets, device, "offsets", table)
        if bounds.ndim != 1:
            raise table_error(table, f"offsets must be 1-D, not {bounds.ndim}-D")
        if not include_last_offset:
            bounds = torch.constant_pad_nd(bounds, (0, 1), len(ids))
        return BagInput(ids, bounds, weights)
    got = f"{ids.ndim}-D ids {'without' if offsets is None else 'with'} offsets"
    raise table_error(table, f"bags are 2-D ids without offsets or 1-D ids with offsets, not {got}")
