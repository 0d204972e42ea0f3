"""The little that the optimizer needs from `torch.distributed`."""

from typing import Any, TypeVar

import torch.distributed

T = TypeVar("T")


def world_size() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_world_size()
    return 1


def from_every_rank(value: T) -> list[T]:
    """Each rank's `value`, in rank order. Every rank must call it."""
    values: list[Any] = [None] * world_size()
    torch.distributed.all_gather_object(values, value)
    return values
