"""A torch model's part in a trainer's checkpoints, for the callbacks of all trainers."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

import embank
from embank._job import as_force, describe_tables, pushed_tables, unattended_tables
from embank._marks import note_loaded
from embank._trainer_rows.keeper import RowKeeper
from embank._trainer_rows.saved import SavedRows, by_store
from embank.torch._parameter.handle import TableHandle
from embank.torch._ranks.group import from_first_rank, is_embedded, on_every_rank, world_size
from embank.torch._saves.saving import catch_up
from embank.torch._state.copies import before_load

ROWS_FILE = "embank_rows.npz"  # Its name in a checkpoint that is a folder.


class ModelRows:
    """Only the rank that writes the trainer's checkpoint saves. Every rank starts and loads."""

    def __init__(self, include_rows: bool, force: bool) -> None:
        self.keeper = RowKeeper(include_rows)
        self._force = as_force(force)

    def check_start(self, handles: list[TableHandle]) -> None:
        """Before the first step, and after the checkpoint to resume from has been loaded."""

        def check() -> None:
            _check_ranks_share(handles)
            self.keeper.check(tables_of(handles))
            if self._force:
                for handle in handles:
                    handle.rows_view.accept_rows()
            else:
                _check_no_leftover(handles)

        on_every_rank(check)

    def save(self, handles: list[TableHandle], file: str | os.PathLike[str]) -> SavedRows:
        """A step ends only when its round is applied, so the other ranks need not be asked."""
        _check_ranks_share(handles)
        trained = {(id(each.source), each.table) for each in handles if each.requires_grad}
        frozen = [each for each in handles if (id(each.source), each.table) not in trained]
        return self.keeper.save(tables_of(handles), file, tables_of(frozen))

    def load(
        self,
        handles: list[TableHandle],
        read: Callable[[], SavedRows | None],
        skip: Iterable[TableHandle] = (),
    ) -> None:
        """Call it before the model's state is loaded, whose marks then match."""
        tables, skipped = tables_of(handles), tables_of(skip)
        stores = {table.store for table in tables if isinstance(table.store, embank.Store)}

        def end_pending_work() -> None:
            for store in stores:
                catch_up(store)
                before_load(store)

        def bring_back() -> bool:
            if (saved := read()) is not None:
                saved.bring_back(tables, self._force, skipped)
            return saved is not None

        def bring_back_own() -> None:
            shared = [table for table in tables if table.store._handle.source is not None]
            if (saved := read()) is not None:
                saved.bring_back(tables, self._force, [*skipped, *shared])

        on_every_rank(end_pending_work)
        if not from_first_rank(bring_back):
            return  # The marks in the model's state then decide whether it can be loaded.
        if world_size() > 1 and any(map(is_embedded, stores)):
            on_every_rank(bring_back_own)
        for handle in handles:
            is_unsynced = self._force or handle.training.sync is False
            if is_unsynced and isinstance(handle.source, embank.Store):
                # Other workers may have pushed between the model's state and the rows' save.
                note_loaded(handle.source, {handle.table: None})

    def save_in(self, handles: list[TableHandle], folder: str | os.PathLike[str]) -> None:
        file = Path(folder, ROWS_FILE)
        self.save(handles, file).write(file)
        self.keeper.prune()

    def load_from(self, handles: list[TableHandle], folder: str | os.PathLike[str]) -> None:
        file = Path(folder, ROWS_FILE)
        self.load(handles, lambda: SavedRows.read(file) if file.exists() else None)


def handles_of(*models: torch.nn.Module) -> list[TableHandle]:
    return [each for model in models for each in model.parameters() if type(each) is TableHandle]


def tables_of(handles: Iterable[TableHandle]) -> list[embank.Table]:
    """Without those of checkpoints, which never change."""
    return [
        embank.Table(each.source, each.table)
        for each in handles
        if isinstance(each.source, embank.Store)
    ]


def _check_ranks_share(handles: list[TableHandle]) -> None:
    for handle in handles if world_size() > 1 else ():
        source = handle.source
        if handle.requires_grad and isinstance(source, embank.Store) and is_embedded(source):
            raise embank.InvalidArgumentError(
                f"table {handle.table!r}: each rank has rows of its own, but the trainer's "
                "checkpoint is the first rank's. Run `embank serve` and use embank.connect()"
            )


def _check_no_leftover(handles: list[TableHandle]) -> None:
    trained = tables_of(each for each in handles if each.requires_grad)
    for store, tables in by_store(trained).items():
        job, client = store._handle.job, store._handle.client()
        own = pushed_tables(client)
        fresh = {each.name for each in tables.values()}.difference(own, job.matched, job.loaded)
        if left := fresh & unattended_tables(client.activity()).keys():
            raise embank.ConflictError(
                f"no checkpoint was loaded, but an earlier run has trained {describe_tables(left)}"
                ", so new dense weights would meet that run's rows. Resume from one of its "
                "checkpoints. To start over, remove the tables with store.drop_table, or use a "
                "new directory. To keep the rows, give the callback force=True"
            )
