"""The callback, which stands between a Trainer and its strategy's saving and loading.

A callback's own hooks would not do. They are not told the file's path, come after the model has
been loaded, and are skipped by `save_weights_only` and while the Tuner runs.
"""

import importlib
import importlib.util
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from embank._trainer_rows.saved import SavedRows
from embank.torch._parameter.handle import TableHandle
from embank.torch._ranks.group import is_first_rank
from embank.torch._saves.model_rows import ModelRows, handles_of, tables_of
from embank.torch._state.modules import hook_tied_modules

_Model = TypeVar("_Model", bound=torch.nn.Module)

_KEY = "embank"  # Its place in a checkpoint.
_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}

if TYPE_CHECKING:
    _Callback = object
else:
    # Lightning is published under two names, and each Trainer knows only its own Callback.
    _modules = [_PACKAGES[name] for name in _PACKAGES if importlib.util.find_spec(name)]
    _bases = [importlib.import_module(name).Callback for name in _modules or ["lightning.pytorch"]]
    _Callback = type("_Callback", tuple(_bases), {})

# `load_from_checkpoint` builds no converted layer, and must still be able to name `load`.
hook_tied_modules()


class Checkpoints(_Callback):
    """Saves the tables with each of the Trainer's checkpoints, and loads them with it.

    A store with a directory keeps the rows for as long as the Trainer keeps the file. With any
    other store, or with `include_rows`, the file holds them. `force` lets a load undo another
    job's training, and lets a new run begin on an earlier run's rows.
    """

    def __init__(self, *, include_rows: bool = False, force: bool = False) -> None:
        self._rows = ModelRows(include_rows, force)

    def setup(self, trainer: Any, pl_module: torch.nn.Module, stage: str) -> None:
        _StrategyHooks(trainer.strategy, self._rows).install()

    def on_save_checkpoint(self, trainer: Any, pl_module: torch.nn.Module, checkpoint: Any) -> None:
        """`setup` has not run in this process if the Trainer has only spawned others."""
        _StrategyHooks(trainer.strategy, self._rows).install()

    def on_train_start(self, trainer: Any, pl_module: torch.nn.Module) -> None:
        self._rows.check_start(handles_of(pl_module))

    def teardown(self, trainer: Any, pl_module: torch.nn.Module, stage: str) -> None:
        self._rows.keeper.prune()  # A plugin may have written the last file in the background.


class _StrategyHooks:
    """Takes the place of three methods on one strategy object."""

    def __init__(self, strategy: Any, rows: ModelRows) -> None:
        self._strategy, self._rows = strategy, rows

    def install(self) -> None:
        strategy = self._strategy
        strategy.save_checkpoint = self.save_checkpoint
        strategy.remove_checkpoint = self.remove_checkpoint
        strategy.load_model_state_dict = self.load_model_state_dict

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, *args: Any, **kwargs: Any
    ) -> None:
        strategy = self._strategy
        if is_first_rank() and (handles := handles_of(strategy.lightning_module)):
            saved = self._rows.save(handles, filepath)
            arrays = {name: torch.from_numpy(each) for name, each in saved.arrays.items()}
            checkpoint = {**checkpoint, _KEY: {"notes": saved.notes, "arrays": arrays}}
        type(strategy).save_checkpoint(strategy, checkpoint, filepath, *args, **kwargs)
        self._rows.keeper.prune()

    def remove_checkpoint(self, filepath: Any) -> None:
        strategy, keeper = self._strategy, self._rows.keeper
        if is_first_rank():
            tables = tables_of(handles_of(strategy.lightning_module))
            keeper.watch(tables, os.path.dirname(filepath))
        keeper.prune()
        type(strategy).remove_checkpoint(strategy, filepath)
        keeper.prune()

    def load_model_state_dict(
        self, checkpoint: Mapping[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        strategy = self._strategy
        _bring_back(self._rows, strategy.lightning_module, checkpoint)
        type(strategy).load_model_state_dict(strategy, checkpoint, *args, **kwargs)


def load(
    model: _Model, path: str | os.PathLike[str], *, force: bool = False, weights_only: bool = True
) -> _Model:
    """Loads a checkpoint's weights and rows into `model` with no Trainer, and returns the model.

    It stands in for `load_from_checkpoint`, which runs no callback. Every rank calls it.
    """
    checkpoint = torch.load(path, map_location="cpu", weights_only=weights_only)
    if (hook := getattr(model, "on_load_checkpoint", None)) is not None:
        hook(checkpoint)
    _bring_back(ModelRows(False, force), model, checkpoint)
    model.load_state_dict(checkpoint["state_dict"], getattr(model, "strict_loading", True))
    return model


def _bring_back(rows: ModelRows, model: torch.nn.Module, checkpoint: Mapping[str, Any]) -> None:
    if _KEY not in checkpoint:
        return  # The marks in the model's state then decide whether it can be loaded.
    arrays = {name: each.cpu().numpy() for name, each in checkpoint[_KEY]["arrays"].items()}
    saved = SavedRows(checkpoint[_KEY]["notes"], arrays)
    rows.load(handles_of(model), lambda: saved, _left_out(model, checkpoint["state_dict"]))


def _left_out(model: torch.nn.Module, state: Mapping[str, Any]) -> list[TableHandle]:
    """A module's `on_load_checkpoint` may drop a weight that it does not want to be loaded."""
    wanted = {
        (id(each.source), each.table)
        for name, each in model.named_parameters(remove_duplicate=False)
        if type(each) is TableHandle
        and (name in state or name.removesuffix("rows") + "weight" in state)
    }
    return [each for each in handles_of(model) if (id(each.source), each.table) not in wanted]
