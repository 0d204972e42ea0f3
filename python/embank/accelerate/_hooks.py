"""The two hooks that Accelerate calls before it saves and before it loads."""

import os
import weakref
from typing import Any

import torch

from embank.torch._saves.model_rows import ModelRows, handles_of, tables_of

_REGISTERED: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def register(accelerator: Any, *, include_rows: bool = False, force: bool = False) -> None:
    """Makes `save_state` save the tables of the prepared models, and `load_state` load them.

    A store with a directory keeps the rows for as long as the folder exists. With any other store,
    or with `include_rows`, the folder holds them. `force` lets a load undo another job's training.
    A second call takes the place of the first.
    """
    rows = ModelRows(include_rows, force)
    rows.keeper.check(tables_of(handles_of(*accelerator._models)))
    is_main = accelerator.is_main_process

    def save(models: list[torch.nn.Module], weights: Any, folder: str) -> None:
        # This waits for no other rank, since many programs save on the main process alone.
        if is_main and (handles := handles_of(*models)):
            rows.save_in(handles, folder)

    def load(models: list[torch.nn.Module], folder: str) -> None:
        if handles := handles_of(*models):
            rows.load_from(handles, folder)
            if is_main:  # `total_limit` deletes folders before the next call of `save`.
                rows.keeper.watch(tables_of(handles), os.path.dirname(os.path.abspath(folder)))

    for earlier in _REGISTERED.get(accelerator, ()):
        earlier.remove()
    _REGISTERED[accelerator] = [
        accelerator.register_save_state_pre_hook(save),
        accelerator.register_load_state_pre_hook(load),
    ]
