"""Finds the modules whose `forward` is running, and where a tensor lies in their inputs.

They are found on the call stack. Hooks would have to be copied, pickled and compiled with a model,
and torch runs none after a KeyboardInterrupt.
"""

from __future__ import annotations

import collections
import dataclasses
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch

_CALL = torch.nn.Module._call_impl.__code__
_MOST_INPUTS = 4096  # How many values of a module's arguments are looked at.


def running_calls(depth: int) -> Iterator[dict[str, Any]]:
    """The variables of each module call around the frame at `depth`, from the innermost outward.

    They include "self", "args" and "kwargs". A value that is added ends with that call.
    """
    frame: FrameType | None = sys._getframe(depth + 1)
    while frame is not None:
        if frame.f_code is _CALL:
            yield frame.f_locals
        frame = frame.f_back


def tensors_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The plain tensors on the host, also those in lists, dicts and dataclasses."""
    values, tensors = [*args, *kwargs.values()], []
    for value in values:  # It grows meanwhile.
        if type(value) is torch.Tensor:
            if is_plain(value):
                tensors.append(value)
        elif isinstance(value, (list, tuple, dict)):
            if len(values) + len(value) <= _MOST_INPUTS:
                values += dict.values(value) if isinstance(value, dict) else value
        elif isinstance(value, collections.UserDict) or dataclasses.is_dataclass(type(value)):
            values.append(getattr(value, "__dict__", None))
    return tensors


def is_plain(value: Any) -> bool:
    if type(value) is not torch.Tensor:
        return False
    # Work on a guess must leave no trace in autograd, where checkpointing would notice it.
    is_constant = not value.requires_grad
    has_memory = value.layout is torch.strided and not (value.is_nested or value._is_zerotensor())
    return is_constant and value.is_cpu and has_memory


class Place(NamedTuple):
    """Where a tensor lay in a module's inputs. Without `strides`, it was one of them."""

    input: int
    offset: int = 0
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] | None = None
    spans_batch: bool = False  # Its first axis is the input's, whatever size that has.

    def view(self, inputs: list[torch.Tensor]) -> torch.Tensor:
        """What lies there in other inputs. Raises IndexError or RuntimeError if nothing does."""
        index, offset, shape, strides, spans_batch = self
        whole = inputs[index]
        if strides is None:
            return whole
        if spans_batch:
            shape = (whole.shape[0], *shape[1:])
        return whole.as_strided(shape, strides, whole.storage_offset() + offset)


class Places:
    """Finds tensors in the inputs of one call."""

    def __init__(self, inputs: list[torch.Tensor]) -> None:
        self._inputs = inputs
        self._by_id = {id(each): index for index, each in enumerate(inputs)}
        self._by_memory: dict[tuple[int, torch.dtype], list[int]] = {}
        for index, each in enumerate(inputs):
            self._by_memory.setdefault(_memory(each), []).append(index)

    def of(self, value: Any) -> Place | None:
        if (index := self._by_id.get(id(value))) is not None:
            return Place(index)
        if not is_plain(value):
            return None
        start = value.storage_offset()
        sharing = self._by_memory.get(_memory(value), ())
        offsets = [(start - self._inputs[each].storage_offset(), each) for each in sharing]
        if (nearest := min((each for each in offsets if each[0] >= 0), default=None)) is None:
            return None
        offset, index = nearest
        spans_batch = value.ndim > 0 and _first_axis(value) == _first_axis(self._inputs[index])
        return Place(index, int(offset), tuple(value.shape), value.stride(), spans_batch)


def _memory(tensor: torch.Tensor) -> tuple[int, torch.dtype]:
    return tensor.untyped_storage().data_ptr(), tensor.dtype


def _first_axis(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape[:1], tensor.stride()[:1]
