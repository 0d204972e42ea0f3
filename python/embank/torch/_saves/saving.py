"""Saves a store together with the rest of the model, and brings both back."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import embank
from embank._checkpoint_info import Which, checkpoints_in
from embank._job import as_force
from embank._marks import note_loaded
from embank.torch._parameter.base import drop_gradients
from embank.torch._prefetch import prefetches_of
from embank.torch._ranks.group import (
    from_every_rank,
    from_first_rank,
    is_embedded,
    on_every_rank,
    world_size,
)
from embank.torch._saves.choice import (
    candidates,
    saved_tables,
    saves_among,
    unclear_error,
    without_ended_jobs,
)
from embank.torch._saves.job_tables import tables_of_all_ranks, tables_of_client
from embank.torch._saves.resuming import Resumption
from embank.torch._saves.state import from_bytes, to_bytes
from embank.torch._state.copies import before_load

_Result = TypeVar("_Result")
_Source: TypeAlias = embank.Store | str | os.PathLike[str]

_STATE = "torch_state"  # Its name in the checkpoint's extra.
_IF_UNCLEAR = (
    "A new job can begin with a save of its own. To take a save's state or tables without going "
    "back, use embank.torch.read_state and store.load. force=True goes back to the first listed"
)


def save(
    store: embank.Store, state: dict[str, Any], *, tag: str | None = None, full: bool = False
) -> embank.CheckpointInfo:
    """Writes a checkpoint that carries `state`, a dict of `state_dict`s and the like.

    Every rank calls it, between two steps. Ranks that share a store save rank 0's `state`.
    `tag` and `full` are as for `Store.checkpoint`.
    """
    job = store._handle.job

    def flush() -> None:
        prefetches_of(store).settle()
        store.flush()
        _ = store.version  # A rank whose pushes were lost must stop the others from saving.

    def write() -> embank.CheckpointInfo:
        # The loaded save's tables stay the job's, so that its saves are known as one line.
        names = sorted(tables.used | job.loaded.keys())
        trained = tables.pushed_to | {n for n in tables.used or names if job.loaded.get(n)}
        # Before the first step, the frozen layers already show which tables are not the job's.
        trained = trained or (tables.trainable if tables.frozen else set())
        written = store._checkpoint(
            {_STATE: to_bytes(state)},
            full=full,
            tag=tag,
            purpose="save",
            tables=[(name, name in trained) for name in names],
        )
        written._extra = None  # Otherwise the whole state would be broadcast to every rank.
        return written

    on_every_rank(flush)
    tables = tables_of_all_ranks(store)
    written = _once(store, write)
    job.saves.add(written.id)
    job.leftovers.clear()
    return written


def load(
    store: embank.Store, which: Which = None, *, force: bool = False, weights_only: bool = True
) -> Any:
    """Restores this job's newest save, or the save `which`, and gives its state, on the CPU.

    The job is known by the tables that its ranks have used, so build the model first. With no save
    of those, this gives None and changes nothing. Every rank calls it. It also answers a
    `RolledBackError`, and drops the row gradients that wait for a step.

    Unless `force`, it raises `ConflictError` if it would undo another job's work, or if there is
    no save and an earlier run has trained the tables. `weights_only=False` unpickles any object,
    and so runs whatever code the checkpoint names.
    """
    force, job = as_force(force), store._handle.job

    def choose() -> tuple[embank.CheckpointInfo | None, set[str]]:
        if which is not None:
            return _checked(store._find(which)), set()
        resumption = Resumption(store, tables)
        found = resumption.choose(force, _IF_UNCLEAR)
        return found, set() if found or force else resumption.leftovers()

    on_every_rank(lambda: catch_up(store))
    tables = tables_of_all_ranks(store)
    chosen, job.leftovers = _once(store, choose)
    if world_size() > 1 and len(set(from_every_rank(chosen is None))) > 1:
        raise embank.NotFoundError("only some of the ranks' own stores have a saved checkpoint")
    if chosen is None:
        return None
    # First, so that a bad state changes nothing.
    state = on_every_rank(lambda: _read(store.at(chosen), weights_only))
    on_every_rank(lambda: before_load(store))
    reached = _once(store, lambda: Resumption(store, tables).go_back_to(chosen, force))
    job.saves |= {chosen.id, reached.id}
    job.loaded = {name: trained for _, name, trained in saved_tables(reached)}
    on_every_rank(lambda: catch_up(store))
    note_loaded(store, dict.fromkeys(store.tables()))
    return state


def find_save(source: _Source, which: Which = None) -> embank.CheckpointInfo | None:
    """The save that `read_state` would read, or None. It serves as the path for `Store.load`."""
    if isinstance(source, embank.Store):
        if which is not None:
            return _checked(source._find(which))
        return Resumption(source, tables_of_client(source)).choose()
    if which is not None:
        with embank.Checkpoint(source, which) as view:
            return _checked(checkpoints_in(view.path)[0])
    if isinstance(source, embank.CheckpointInfo):
        return _checked(source)
    listed = checkpoints_in(source)
    if len(listed) == 1 and os.path.samefile(listed[0].path, source):
        return _checked(listed[0])
    found = candidates(saves_among(listed, {}), set())
    if len(found) > 1:
        with embank.Checkpoint(listed[-1]) as view:
            found = without_ended_jobs(found, view.tables())
    if len(found) > 1:
        raise unclear_error(found, (), "")
    return found[0].info if found else None


def read_state(source: _Source, which: Which = None, *, weights_only: bool = True) -> Any:
    """The state that `save` wrote, on the CPU, or None if there is no save. It changes nothing.

    `source` is a store, a follower, a checkpoint, or the path of a folder of checkpoints or of a
    data directory. By default it reads the newest save of the tables that the store's client has
    used, and raises `ConflictError` if several jobs' saves fit. One rank can call it alone.
    """
    found = find_save(source, which)
    while found is not None:
        try:
            if isinstance(source, embank.Store):
                return _read(source.at(found), weights_only)
            return _read(embank.Checkpoint(found), weights_only)
        except embank.NotFoundError:
            # A newer save may have pruned this one since it was listed.
            missing, found = found, find_save(source, which)
            if found == missing:
                raise
    return None


def _checked(checkpoint: embank.CheckpointInfo) -> embank.CheckpointInfo:
    if not checkpoint._is_save:
        raise embank.NotFoundError(
            f"the checkpoint {checkpoint.path} holds no state, since embank.torch.save did not "
            "write it. store.restore and store.at take any checkpoint"
        )
    return checkpoint


def _read(view: embank.Checkpoint, weights_only: bool) -> Any:
    with view:
        return from_bytes(view.extra[_STATE], weights_only, view.path)


def _once(store: embank.Store, action: Callable[[], _Result]) -> _Result:
    """Runs `action` once for each store: on rank 0 for a shared one, and else on every rank."""
    return on_every_rank(action) if is_embedded(store) else from_first_rank(action)


def catch_up(store: embank.Store) -> None:
    """Drops or finishes all pending work, and consumes a `RolledBackError` if one is due."""
    drop_gradients(store)
    prefetches_of(store).drop()
    with contextlib.suppress(embank.RolledBackError):
        store.flush()
    with contextlib.suppress(embank.RolledBackError):
        _ = store.version
