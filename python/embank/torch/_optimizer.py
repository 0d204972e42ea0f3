"""The `torch.optim.Optimizer` that turns a model's row gradients into one push."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch

import embank
from embank._known_tables import KnownTables, known_tables, push_at_current_rates
from embank.torch._layer import Layer, layers_of, reach_layers_from, trainable_layers_of
from embank.torch._lookups import for_store
from embank.torch._norms import norm_of_rows, norm_of_tensors
from embank.torch._overflow import overflow_on_any_rank
from embank.torch._prefetch import prefetches_of
from embank.torch._ranks import world_size
from embank.torch._rates import align_schedulers, follow_table, is_scheduler_stepping
from embank.torch._table_gradients import StandIn, TableGradients, scale_all

_CLIP_EPSILON = 1e-6  # As in torch.nn.utils.clip_grad_norm_.
_NO_GROUP: dict[str, Any] = {}


class Optimizer(torch.optim.Optimizer):
    """Trains the embank layers of `model`, a module or several. Dense parameters need their own.

    There is one param group for each table, with its "name" and "lr". The update rule and its
    state are the table's, in the store, and when an alter replaces them, the group takes the new
    rate. Layers on a checkpoint are left out. Under `torch.distributed`, `average` divides the
    gradients by the world size, as DDP does.
    """

    # GradScaler then calls step() after an overflow too, so the overflowed gradients are consumed.
    _step_supports_amp_scaling = True
    _followed: KnownTables | None = None  # What the groups were last brought in line with.
    _are_schedulers_aligned = False  # Not after loading, which may bring back their old rates.

    def __init__(
        self, model: torch.nn.Module | Iterable[torch.nn.Module], average: bool = True
    ) -> None:
        modules = [model] if isinstance(model, torch.nn.Module) else list(model)
        if not modules or not all(isinstance(module, torch.nn.Module) for module in modules):
            raise TypeError("embank.torch.Optimizer takes the model itself, not its parameters")
        whole = torch.nn.ModuleList(modules)
        if not layers_of(whole):
            raise embank.InvalidArgumentError("the model has no embank layers")
        layers = trainable_layers_of(whole)
        _check_one_store(layers)
        self.average = average
        by_table: dict[str, list[Layer]] = {}
        for layer in layers:
            for name in layer.tables:
                by_table.setdefault(name, []).append(layer)
        groups = [_group(name, readers) for name, readers in by_table.items()]
        # A model that reads only checkpoints has no groups, which torch would refuse.
        super().__init__(groups or [_NO_GROUP], {"lr": groups[0]["lr"] if groups else 0.0})
        for module in modules:
            reach_layers_from(module)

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
        vars(self)["param_groups"] = groups  # torch also writes there directly.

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
            if self._groups and not self._overflowed():
                store, stepped = self.store, {table.name for table in self._tables()}
                with prefetches_of(store).across_step(store, stepped):
                    self._push()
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
        for table in self._tables():
            table.clear()

    def clip_grad_norm_(
        self, max_norm: float, parameters: torch.Tensor | Iterable[torch.Tensor] = ()
    ) -> torch.Tensor:
        """Clips row gradients and those of `parameters` by their joint 2-norm, and returns it.

        Under `torch.distributed` the norm covers the rows of all ranks, and all must call this.
        """
        if isinstance(parameters, torch.Tensor):
            parameters = [parameters]
        dense = [parameter.grad.detach() for parameter in parameters if parameter.grad is not None]
        row_norm = norm_of_rows(self._tables()) / self._ranks_to_average()
        norm = norm_of_tensors([row_norm, *dense])
        # A NaN norm scales nothing, so that a push can still name the table at fault.
        factor = (float(max_norm) / (norm + _CLIP_EPSILON)).clamp(max=1.0).nan_to_num(nan=1.0)
        rows = [entry.gradient for table in self._tables() for entry in table.entries()]
        scale_all([*rows, *dense], factor)
        return norm

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if param_group is _NO_GROUP:
            return
        params = param_group["params"]
        if not (isinstance(params, list) and len(params) == 1 and isinstance(params[0], StandIn)):
            raise embank.InvalidArgumentError(
                "embank.torch.Optimizer trains only tables: give parameters to a torch optimizer"
            )
        super().add_param_group(param_group)
        self._followed = None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the param groups, matching them by table name."""
        saved = {group.get("name"): group for group in state_dict["param_groups"]}
        names = [table.name for table in self._tables()]
        if set(saved) != set(names):
            raise embank.InvalidArgumentError(
                f"the state is for the tables {list(saved)}, but this optimizer has {names}"
            )
        super().load_state_dict({**state_dict, "param_groups": [saved[name] for name in names]})
        self._followed, self._are_schedulers_aligned = None, False

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "average": self.average}

    @property
    def store(self) -> embank.Store:
        if not self._groups:
            raise embank.InvalidArgumentError("the model's layers read only checkpoints")
        store: embank.Store = self._groups[0]["params"][0].gradients.layers[0].store
        return store

    @property
    def _groups(self) -> list[dict[str, Any]]:
        groups: list[dict[str, Any]] = vars(self)["param_groups"]
        return groups

    def _tables(self) -> list[TableGradients]:
        return [group["params"][0].gradients for group in self._groups]

    def _follow(self, known: KnownTables) -> None:
        if known is self._followed:
            return
        for group, table in zip(self._groups, self._tables(), strict=True):
            # A table that is gone is for the next pull or push to report.
            with contextlib.suppress(embank.NotFoundError):
                if follow_table(group, known[table.name]):
                    self._are_schedulers_aligned = False
        if not self._are_schedulers_aligned:
            align_schedulers(self, self._groups)  # The next push does so again, after any loading.
        self._followed = known

    def _ranks_to_average(self) -> int:
        return world_size() if self.average else 1

    def _overflowed(self) -> bool:
        found = getattr(self, "found_inf", None)  # Set by GradScaler, for this step alone.
        if found is None:
            return False
        flags = [flag for table in self._tables() for flag in table.overflow_flags]
        return overflow_on_any_rank(found, flags)

    def _push(self) -> None:
        loss_scale = getattr(self, "grad_scale", None)
        factor = 1 / (self._ranks_to_average() * (1.0 if loss_scale is None else loss_scale))
        gathered = [table.entries() for table in self._tables()]
        scale_all((entry.gradient for entries in gathered for entry in entries), factor)
        updates: dict[str, Any] = {}
        versions: dict[str, int] = {}
        groups: dict[str, dict[str, Any]] = {}
        for group, entries in zip(self._groups, gathered, strict=True):
            if not entries:
                continue  # As in torch, a table without a gradient takes no step.
            name = group["params"][0].gradients.name
            updates[name] = [(each.lookup.feature(), for_store(each.gradient)) for each in entries]
            versions[name] = min([entry.version for entry in entries])
            groups[name] = group

        def rates(known: KnownTables) -> dict[str, float]:
            self._follow(known)
            if not self._are_schedulers_aligned:
                align_schedulers(self, self._groups)
                self._are_schedulers_aligned = True
            return {name: float(group["lr"]) for name, group in groups.items()}

        push_at_current_rates(self.store, updates, versions, rates)


def _group(name: str, layers: list[Layer]) -> dict[str, Any]:
    table = known_tables(layers[0].tables[name].store)[name]
    params = [StandIn(layers, name)]
    return {"params": params, "name": name, "lr": table.lr, "optimizer": table.optimizer}


def _check_one_store(layers: list[Layer]) -> None:
    for layer in layers:
        if layer.store is not layers[0].store:
            one, other = (next(iter(each.tables)) for each in (layers[0], layer))
            raise embank.InvalidArgumentError(
                f"tables {one!r} and {other!r} use different stores "
                "or connections, but a step is one push: make an Optimizer for each"
            )
