"""Saves a store together with the rest of the model, and brings both back."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import embank
from embank.torch._prefetch import prefetches_of
from embank.torch._ranks import (
    from_every_rank,
    from_first_rank,
    is_embedded,
    on_every_rank,
    world_size,
)
from embank.torch._state import from_bytes, to_bytes
from embank.torch._table_gradients import drop_gradients

_Result = TypeVar("_Result")

_STATE = "torch_state"  # Its name in the checkpoint's extra.


def save(store: embank.Store, state: dict[str, Any]) -> embank.CheckpointInfo:
    """Writes a checkpoint that carries `state`, a dict of `state_dict`s and the like.

    Every rank calls it, between two steps. Ranks that share a store save rank 0's `state`.
    """

    def flush() -> None:
        prefetches_of(store).settle()
        store.flush()
        _ = store.version  # A rank whose pushes were lost must stop the others from saving.

    def write() -> embank.CheckpointInfo:
        written = store.checkpoint({_STATE: to_bytes(state)})
        written._extra = None  # Otherwise the whole state would be broadcast to every rank.
        return written

    on_every_rank(flush)
    return _once(store, write)


def load(store: embank.Store, *, weights_only: bool = True) -> Any:
    """Restores the newest checkpoint that `save` wrote, and gives its state, on the CPU.

    If there is none, it gives None and changes nothing. Every rank calls it. It also answers a
    `RolledBackError`, and drops the row gradients that wait for a step. `weights_only=False`
    unpickles any object, and so runs whatever code the checkpoint names.
    """

    def read(checkpoint: embank.CheckpointInfo) -> Any:
        with store.at(checkpoint) as view:
            return from_bytes(view.extra[_STATE], weights_only, checkpoint.path)

    on_every_rank(lambda: _catch_up(store))
    checkpoint = _once(store, lambda: _newest_saved(store))
    if world_size() > 1 and len(set(from_every_rank(checkpoint is None))) > 1:
        raise embank.NotFoundError("only some of the ranks' own stores have a saved checkpoint")
    if checkpoint is None:
        return None
    state = on_every_rank(lambda: read(checkpoint))  # First, so that a bad state changes nothing.
    _once(store, lambda: store.restore(checkpoint))
    on_every_rank(lambda: _catch_up(store))
    return state


def _once(store: embank.Store, action: Callable[[], _Result]) -> _Result:
    """Runs `action` once for each store: on rank 0 for a shared one, and else on every rank."""
    return on_every_rank(action) if is_embedded(store) else from_first_rank(action)


def _newest_saved(store: embank.Store) -> embank.CheckpointInfo | None:
    for checkpoint in reversed(store.checkpoints()):
        # `keep` may prune one after it was listed.
        with contextlib.suppress(embank.NotFoundError):
            if _STATE in checkpoint._open().extra_names():
                return checkpoint
    return None


def _catch_up(store: embank.Store) -> None:
    """Drops or finishes all pending work, and consumes a `RolledBackError` if one is due."""
    drop_gradients(store)
    prefetches_of(store).drop()
    with contextlib.suppress(embank.RolledBackError):
        store.flush()
    with contextlib.suppress(embank.RolledBackError):
        _ = store.version
