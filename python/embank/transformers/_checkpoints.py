"""The callback. `embank.torch._state.callers` tells it what the Trainer's own events do not."""

from typing import Any

import torch
from transformers.trainer_callback import ExportableState, TrainerCallback

import embank
from embank.torch._ranks.group import is_first_rank
from embank.torch._saves.model_rows import ModelRows, handles_of, tables_of
from embank.torch._state.callers import TRAINER, variables_of


class Checkpoints(TrainerCallback, ExportableState):  # type: ignore[misc]
    """Saves the tables with each of the Trainer's checkpoints, and loads them with it.

    A store with a directory keeps the rows for as long as the Trainer keeps the folder. With any
    other store, or with `include_rows`, the folder holds them. `force` lets a load undo another
    job's training, and lets a new run begin on an earlier run's rows.
    """

    def __init__(self, *, include_rows: bool = False, force: bool = False) -> None:
        self._rows = ModelRows(include_rows, force)
        self._include_rows = include_rows
        self._has_saved = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        # The Trainer expects an entry even in a state that was saved without this callback.
        state.stateful_callbacks.setdefault(type(self).__name__, self._exported())
        handles = handles_of(objects["model"])
        self._rows.check_start(handles)
        if is_first_rank():
            self._rows.keeper.watch(tables_of(handles), args.output_dir)

    def state(self) -> dict[str, Any]:
        """The Trainer asks just before it completes a checkpoint and deletes older ones.

        `on_save` comes after both, so a kill before it could leave no checkpoint with rows.
        """
        saving = variables_of(TRAINER, "_save_checkpoint")
        if saving is not None and is_first_rank():
            if handles := handles_of(saving["self"].model):
                self._rows.save_in(handles, saving["output_dir"])
            self._has_saved = True
        return self._exported()

    def on_save(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if is_first_rank() and not self._has_saved:
            raise embank.InvalidArgumentError(
                "this Trainer has written a checkpoint without asking its callbacks for their "
                "state, so the rows are not in it. Its _save_checkpoint must call the Trainer's own"
            )
        self._has_saved = False
        self._rows.keeper.prune()

    def on_train_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._rows.keeper.prune()

    def _before_embank_load(self, model: torch.nn.Module, folder: str) -> None:
        if handles := handles_of(model):
            self._rows.load_from(handles, folder)

    def _exported(self) -> dict[str, Any]:
        # `force` is consent for one run, and must not come back with a checkpoint.
        return {"args": {"include_rows": self._include_rows}, "attributes": {}}
