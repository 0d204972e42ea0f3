"""The callback that keeps a model's rows with the weights that are saved of it."""

from typing import Any

import keras

import embank
from embank._job import as_force
from embank._trainer_rows.keeper import RowKeeper
from embank._trainer_rows.saved import SavedRows, by_store
from embank.keras._weights.anchor import Anchor, anchors_of


class Checkpoints(keras.callbacks.Callback):  # type: ignore[misc]
    """From `fit` on, the model's `save`, `save_weights` and `get_weights` also keep its rows.

    So do `ModelCheckpoint`, `BackupAndRestore` and `EarlyStopping`, which call those, and loading
    such weights brings the rows back. A store with a directory keeps them in a checkpoint. For any
    other, or with `include_rows`, they go into the file. With `force`, a load goes back even if
    that undoes another job's training.
    """

    def __init__(self, *, include_rows: bool = False, force: bool = False) -> None:
        super().__init__()
        self.keeper = RowKeeper(include_rows)
        self.force = as_force(force)

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        anchors = anchors_of(model)
        self.keeper.check(anchor.rows.table for anchor in anchors)
        for anchor in anchors:
            anchor.rows.callback = self

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.set_model(self.model)  # The first batch may have built more layers.

    def on_train_end(self, logs: Any = None) -> None:
        self.keeper.prune()

    def save(self, anchors: list[Anchor], file: Any) -> SavedRows:
        tables = [anchor.rows.table for anchor in anchors]
        trained = {anchor.rows.table.name for anchor in anchors if anchor.trainable}
        return self.keeper.save(tables, file, [each for each in tables if each.name not in trained])

    def hold(self, anchors: list[Anchor]) -> tuple[SavedRows, list[embank.Checkpoint]]:
        """Keeps the rows for as long as the result lives, so that a killed run leaves no tag."""
        saved = self.save(anchors, None)
        notes = saved.tables
        stores = {
            notes[key]["checkpoint"]["id"]: store
            for store, own in by_store(anchor.rows.table for anchor in anchors).items()
            for key in own
            if "checkpoint" in notes[key]
        }
        views = [store.at(id) for id, store in stores.items()]
        self.keeper.release(saved)
        return saved, views


def callback_of(anchors: list[Anchor]) -> Checkpoints | None:
    return next((anchor.rows.callback for anchor in anchors if anchor.rows.callback), None)
