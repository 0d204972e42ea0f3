"""The little that embank needs from `torch.distributed`."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import torch.distributed

import embank
from embank._base_store import BaseStore

T = TypeVar("T")

# The modules in which FSDP and `fully_shard` take parameters apart, and how far up the stack.
_SHARDING_MODULES = (
    "fsdp._flat_param",
    "fsdp.flat_param",
    "fsdp._fully_shard._fsdp_param",
    "fsdp._fsdp_param",
)
_FRAMES_TO_SHARDING = 8


def world_size() -> int:
    return torch.distributed.get_world_size() if has_group() else 1


def is_first_rank() -> bool:
    return world_size() == 1 or torch.distributed.get_rank() == 0


def is_embedded(store: BaseStore) -> bool:
    """Whether the store lives in this process, and so belongs to this rank alone."""
    return store._handle.source is None


def ranks_of_running_ddp() -> int | None:
    """Inside the forward pass of a `DistributedDataParallel`, the size of its process group."""
    ddp = torch.nn.parallel.DistributedDataParallel._active_ddp_module
    return None if ddp is None else int(ddp.process_group.size())


def is_asked_by_ddp() -> bool:
    """For a property: whether it is `DistributedDataParallel` that reads it."""
    return sys._getframe(2).f_globals.get("__name__") == "torch.nn.parallel.distributed"


def refuse_sharding(table: str) -> None:
    """Raises if it is FSDP that asks for the values of this table's parameter."""
    frame: FrameType | None = sys._getframe(1) if has_group() else None
    for _ in range(_FRAMES_TO_SHARDING):
        if frame is None:
            return
        if frame.f_globals.get("__name__", "").endswith(_SHARDING_MODULES):
            raise embank.InvalidArgumentError(
                f"table {table!r}: FSDP cannot shard it, since its rows are in the store. Leave "
                "embank's layers out, with FSDP's ignored_modules or fully_shard's ignored_params"
            )
        frame = frame.f_back


def from_every_rank(value: T) -> list[T]:
    """Each rank's `value`, in rank order. Every rank must call it."""
    values: list[Any] = [None] * world_size()
    torch.distributed.all_gather_object(values, value)
    return values


def on_every_rank(action: Callable[[], T]) -> T:
    """Every rank acts, and waits for the others. If one fails, all raise."""
    if world_size() == 1:
        return action()
    try:
        result = action()
    except Exception as error:
        from_every_rank(_portable(error))
        raise
    for failure in from_every_rank(None):
        if failure is not None:
            raise failure
    return result


def from_first_rank(action: Callable[[], T]) -> T:
    """Rank 0 acts, and every rank gets its result or its error."""
    if world_size() == 1:
        return action()
    shared: list[Any] = [on_every_rank(action if is_first_rank() else lambda: None)]
    torch.distributed.broadcast_object_list(shared, src=0)
    result: T = shared[0]
    return result


def has_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _portable(error: Exception) -> embank.Error:
    """The error as other ranks raise it. One that cannot be pickled would leave them waiting."""
    where = f"on rank {torch.distributed.get_rank()}"
    if not isinstance(error, embank.Error):
        return embank.Error(f"{where}: {type(error).__name__}: {error}")
    copy = type(error)(f"{where}: {error}")
    vars(copy).update({k: v for k, v in vars(error).items() if k in ("version", "applied")})
    return copy
