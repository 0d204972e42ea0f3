"""An optimizer for a model's tables alone, each at a rate of its own."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch

import embank
from embank._known_tables import KnownTables, known_tables
from embank.torch._layer import Layer, layers_of, trainable_layers_of
from embank.torch._parameter.gradient import as_tensors, of_each_id, scale_all
from embank.torch._parameter.handle import TableHandle
from embank.torch._ranks.exchange import meet_ranks
from embank.torch._ranks.group import world_size
from embank.torch._steps.holders import take_over
from embank.torch._steps.norms import norm_of_rows, norm_of_tensors
from embank.torch._steps.push import entries_of, gradients_of, has_overflowed, push_step
from embank.torch._steps.rates import align_schedulers, follow_table, is_scheduler_stepping

_CLIP_EPSILON = 1e-6  # As in torch.nn.utils.clip_grad_norm_.
_NO_GROUP: dict[str, Any] = {}


class Optimizer(torch.optim.Optimizer):
    """Trains the embank layers of `model`, a module or several. No other optimizer then does.

    There is one param group for each table, with its "name" and "lr". The update rule and its
    state are the table's, in the store, and when an alter replaces them, the group takes the new
    rate. Layers on a checkpoint are left out. Under `torch.distributed`, `average` divides the
    gradients by the world size, as DDP does, and `sync=False` lets each rank push on its own.
    """

    _pushes_itself = True
    _followed: KnownTables | None = None  # What the groups were last brought in line with.
    _are_schedulers_aligned = False  # Not after loading, which may bring back their old rates.

    def __init__(
        self,
        model: torch.nn.Module | Iterable[torch.nn.Module],
        average: bool = True,
        sync: bool | None = None,
    ) -> None:
        modules = [model] if isinstance(model, torch.nn.Module) else list(model)
        if not modules or not all(isinstance(module, torch.nn.Module) for module in modules):
            raise TypeError("embank.torch.Optimizer takes the model itself, not its parameters")
        whole = torch.nn.ModuleList(modules)
        if not layers_of(whole):
            raise embank.InvalidArgumentError("the model has no embank layers")
        layers = trainable_layers_of(whole)
        _check_one_store(layers)
        self.average, self.sync, self._layers = average, sync, layers
        by_table: dict[str, dict[int, TableHandle]] = {}
        for layer in layers:
            for name, handle in layer.handles.items():
                by_table.setdefault(name, {})[id(handle)] = handle
        groups = [_group(list(handles.values())) for handles in by_table.values()]
        # A model that reads only checkpoints has no groups, which torch would refuse.
        super().__init__(groups or [_NO_GROUP], {"lr": groups[0]["lr"] if groups else 0.0})

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """They reflect each alter that the client has heard of, so that a later edit holds."""
        if self._groups and (store := self.store)._handle.is_open_here():
            known = known_tables(store)
            if known is not self._followed and not is_scheduler_stepping():
                self._follow(known)
        return self._groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._groups = groups

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """`GradScaler` then calls step() after an overflow too, which consumes the gradients."""
        for handle in self._handles():
            handle.ensure_gradient()  # It refuses an optimizer in which it finds nothing to check.
        return True

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Pushes what `backward` gathered, atomically, even if that is nothing.

        The gradients are consumed whether or not the store takes them, so after an error the
        loop can go on with its next forward pass. Returns the closure's result.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            if self._groups and not has_overflowed(self):
                with torch.no_grad():
                    push_step(self, self.store, self._tables(), self._rates, self._order(), {})
        except BaseException:
            # GradScaler removes these only after a success, and would compound the old scale.
            vars(self).pop("grad_scale", None)
            vars(self).pop("found_inf", None)
            raise
        finally:
            self.zero_grad()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops what `backward` gathered."""
        for handle in self._handles():
            handle.gradient = None

    def clip_grad_norm_(
        self, max_norm: float, parameters: torch.Tensor | Iterable[torch.Tensor] = ()
    ) -> torch.Tensor:
        """Clips row gradients and those of `parameters` by their joint 2-norm, and returns it.

        Under `torch.distributed` the norm covers the rows of all ranks, and all must call this.
        """
        if isinstance(parameters, torch.Tensor):
            parameters = [parameters]
        others = (each for each in parameters if not isinstance(each, TableHandle))
        dense = [each.grad.detach() for each in others if each.grad is not None]
        tables, order = self._tables(), self._order()
        if tables and world_size() > 1:
            meet_ranks(self._handles()[0], "clip their gradients")
        rows = [part for each in gradients_of(self._handles()) for part in each.tensors()]
        of_tables = {
            name: of_each_id(
                as_tensors(entries_of(gradients_of(handles), order), False),
                handles[0].empty.float(),
            )
            for name, handles in tables.items()
        }
        row_norm = norm_of_rows(of_tables) / (world_size() if self.average else 1)
        norm = norm_of_tensors([row_norm, *dense])
        # A NaN norm scales nothing, so that a push can still name the table at fault.
        factor = (float(max_norm) / (norm + _CLIP_EPSILON)).clamp(max=1.0).nan_to_num(nan=1.0)
        scale_all([*rows, *dense], factor)
        return norm

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if param_group is _NO_GROUP:
            return
        params = param_group["params"]
        if "name" not in param_group or not all(type(each) is TableHandle for each in params):
            raise embank.InvalidArgumentError(
                "embank.torch.Optimizer trains only tables: give parameters to a torch optimizer"
            )
        super().add_param_group(param_group)
        self._take_over(params)
        self._followed = None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the param groups, matching them by table name."""
        saved = {group.get("name"): group for group in state_dict["param_groups"]}
        tables = self._tables()
        names = list(tables)
        if set(saved) != set(names):
            raise embank.InvalidArgumentError(
                f"the state is for the tables {list(saved)}, but this optimizer has {names}"
            )
        # Handles have no state, and another model may read a table through more layers.
        groups = [{**saved[name], "params": list(map(id, tables[name]))} for name in names]
        super().load_state_dict({**state_dict, "param_groups": groups})
        self._followed, self._are_schedulers_aligned = None, False

    def __getstate__(self) -> dict[str, Any]:
        own = {"average": self.average, "sync": self.sync, "_layers": self._layers}
        return {**super().__getstate__(), **own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._groups = vars(self).pop("param_groups")  # torch has put them there directly.
        self._take_over(self._handles())

    @property
    def store(self) -> embank.Store:
        if not self._groups:
            raise embank.InvalidArgumentError("the model's layers read only checkpoints")
        return cast(embank.Store, self._groups[0]["params"][0].source)

    def _tables(self) -> dict[str, list[TableHandle]]:
        return {group["params"][0].table: group["params"] for group in self._groups}

    def _handles(self) -> list[TableHandle]:
        return [handle for group in self._groups for handle in group["params"]]

    def _order(self) -> dict[int, int]:
        return {id(layer): place for place, layer in enumerate(self._layers)}

    def _take_over(self, handles: list[TableHandle]) -> None:
        take_over(self, handles)
        for handle in handles:
            handle.training.average, handle.training.sync = self.average, self.sync

    def _follow(self, known: KnownTables) -> None:
        if known is self._followed:
            return
        for group, name in zip(self._groups, self._tables(), strict=True):
            # A table that is gone is for the next pull or push to report.
            with contextlib.suppress(embank.NotFoundError):
                if follow_table(group, known[name]):
                    self._are_schedulers_aligned = False
        if not self._are_schedulers_aligned:
            align_schedulers(self, self._groups)  # The next push does so again, after any loading.
        self._followed = known

    def _rates(self, known: KnownTables, names: list[str]) -> dict[str, float]:
        self._follow(known)
        if not self._are_schedulers_aligned:
            align_schedulers(self, self._groups)
            self._are_schedulers_aligned = True
        groups = dict(zip(self._tables(), self._groups, strict=True))
        return {name: float(groups[name]["lr"]) for name in names}


def _group(handles: list[TableHandle]) -> dict[str, Any]:
    name = handles[0].table
    table = known_tables(cast(embank.Store, handles[0].source))[name]
    return {"params": handles, "name": name, "lr": table.lr, "optimizer": table.optimizer}


def _check_one_store(layers: list[Layer]) -> None:
    for layer in layers:
        if layer.store is not layers[0].store:
            one, other = (next(iter(each.tables)) for each in (layers[0], layer))
            raise embank.InvalidArgumentError(
                f"tables {one!r} and {other!r} use different stores "
                "or connections, but a step is one push: make an Optimizer for each"
            )
