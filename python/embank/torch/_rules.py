"""Translates a param group of one of torch's own optimizers into a table's rule and rate."""

import inspect
import weakref
from typing import Any

import torch
from torch import optim

import embank
from embank._known_tables import KnownTables, adopt_optimizer
from embank.torch._handle import TableHandle
from embank.torch._holders import FIRST_LR, Group
from embank.torch._inputs import table_error
from embank.torch._matrix import is_trained_by_job
from embank.torch._push import gradients_of

_KINDS = (optim.SGD, optim.Adagrad, optim.AdamW, optim.Adam, optim.SparseAdam)
_ASK = "Give its layer, or convert, an optimizer= such as embank.Adagrad(lr=0.05)"


class StockStep:
    """One step of `optimizer` on the tables of one store."""

    def __init__(
        self, optimizer: optim.Optimizer, store: embank.Store, held: list[tuple[Group, TableHandle]]
    ) -> None:
        self._optimizer, self._store = optimizer, store
        self.tables: dict[str, list[TableHandle]] = {}
        self._groups: dict[str, Group] = {}
        for group, handle in held:
            self.tables.setdefault(handle.table, []).append(handle)
            first = self._groups.setdefault(handle.table, group)
            if first is not group and _options(first) != _options(group):
                cause = "its layers are in param groups with different options. Put them in one"
                raise table_error(handle.table, cause)
        self.factors = {name: -1.0 for name, each in self._groups.items() if each.get("maximize")}

    def rates(self, known: KnownTables, names: list[str]) -> dict[str, float]:
        rates = {}
        for name in names:
            group, table = self._groups[name], known[name]
            stated = "optimizer" in self._store._handle.job.stated.get(name, ())
            if stated or not table.follows_trainer:
                rates[name] = table.lr * _schedule(group, name)
                continue
            handle, taken = self.tables[name][0], self._steps_taken(name)
            rule, steppers = _rule(self._optimizer, group, name), handle.training.steppers
            is_new = not steppers or steppers[-1]() is not self._optimizer
            restart = is_new and not taken and is_trained_by_job(self._store, name)
            if is_new:
                steppers.append(weakref.ref(self._optimizer))
            adopt_optimizer(self._store, name, rule, restart)
            rates[name] = float(group["lr"]) / (1 + taken * group.get("lr_decay", 0))
        return rates

    def count(self) -> None:
        """Keeps the count where torch does, so that `state_dict` carries it."""
        for name, handles in self.tables.items():
            if gradients_of(handles):
                steps = torch.tensor(self._steps_taken(name) + 1.0, device="cpu")
                self._optimizer.state[handles[0]]["step"] = steps

    def _steps_taken(self, name: str) -> int:
        return int(self._optimizer.state.get(self.tables[name][0], {}).get("step", 0))


def _options(group: Group) -> dict[str, Any]:
    return {k: v for k, v in group.items() if k not in ("params", "param_names", "name")}


def _schedule(group: Group, table: str) -> float:
    """The group's rate over the one that it was made with, or over the peak of its cycle."""
    lr, first = group.get("lr"), group.get("max_lr", group.get(FIRST_LR, group.get("initial_lr")))
    if lr is None or first is None:
        return 1
    if not first and lr:
        cause = "its rate is scaled as its param group's is, so the group cannot be made with lr=0"
        raise table_error(table, cause)
    return float(lr) / float(first) if lr else 0


def _rule(optimizer: optim.Optimizer, group: Group, table: str) -> embank.Optimizer:
    step = inspect.unwrap(type(optimizer).step)
    kinds = (k for k in _KINDS if isinstance(optimizer, k) and step is inspect.unwrap(k.step))
    kind = next(kinds, None)
    if kind is None:
        raise table_error(table, f"the store has no rule like {type(optimizer).__name__}. {_ASK}")
    lr, decay = group.get(FIRST_LR) or float(group["lr"]), group.get("weight_decay", 0)
    if kind is optim.SGD:
        if group["momentum"] and group["dampening"]:
            raise table_error(table, f"the store's SGD has no dampening. {_ASK}")
        return embank.SGD(lr, group["momentum"], nesterov=group["nesterov"], weight_decay=decay)
    if kind is optim.Adagrad:
        initial = optimizer.defaults["initial_accumulator_value"]
        return embank.Adagrad(lr, initial_accumulator=initial, eps=group["eps"], weight_decay=decay)
    if kind is optim.Adam and decay and not group.get("decoupled_weight_decay"):
        raise table_error(table, f"the store's Adam decays weights as AdamW does. {_ASK}")
    first, second = map(float, group["betas"])
    amsgrad = group.get("amsgrad", False)
    return embank.Adam(
        lr, betas=(first, second), eps=group["eps"], weight_decay=decay, amsgrad=amsgrad
    )
