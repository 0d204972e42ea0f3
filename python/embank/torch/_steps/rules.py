"""Translates a param group of one of torch's own optimizers into a rule of the store."""

import functools
import inspect
from typing import Any, NamedTuple

from torch import optim

import embank
from embank._known_tables import Hyperparameters
from embank.torch._inputs import table_error
from embank.torch._steps.holders import Group, delegates

ASK_FOR_OPTIMIZER = "Give its layer, or convert, an optimizer= such as embank.Adagrad(lr=0.05)"

_STOCK = (optim.SGD, optim.Adagrad, optim.AdamW, optim.Adam, optim.SparseAdam)
_TORCHREC_ROWWISE = ("torchrec.optim.rowwise_adagrad", "RowWiseAdagrad")
# A schedule that falls to 0 may end this far below it by rounding.
_LEAST_LR = -1e-12


class Form(NamedTuple):
    """The options that no push can set, so that the table must have adopted them."""

    kind: type[embank.Optimizer]
    has_momentum: bool = False
    amsgrad: bool = False
    initial_accumulator: float = 0

    @property
    def has_slots(self) -> bool:
        return self.kind is not embank.SGD or self.has_momentum


class Rule(NamedTuple):
    """What a param group would do to a weight in its next step."""

    form: Form
    lr: float
    values: Hyperparameters
    factor: float = 1  # Of the gradient.

    def as_optimizer(self, lr: float, table: str) -> embank.Optimizer:
        form, values = self.form, self.values
        options: dict[str, Any] = {"eps": values.eps, "weight_decay": values.weight_decay}
        if form.kind is embank.SGD:
            options |= {"eps": None, "momentum": values.momentum, "nesterov": values.nesterov}
        elif form.kind is embank.Adam:
            options |= {"betas": (values.beta1, values.beta2), "amsgrad": form.amsgrad}
        else:
            options["initial_accumulator"] = form.initial_accumulator
        if form.kind is embank.RowwiseAdagrad:
            del options["weight_decay"]
        try:
            return form.kind(lr, **{k: v for k, v in options.items() if v is not None})
        except embank.InvalidArgumentError as error:
            cause = f"it cannot follow its param group, since {error}"
            raise table_error(table, f"{cause}. {ASK_FOR_OPTIMIZER}") from None


def rule_of(optimizer: optim.Optimizer, group: Group, state: dict[str, Any], table: str) -> Rule:
    """`state` is what the optimizer keeps for the table's handle."""
    cls: type = type(optimizer)
    name = cls.__name__
    if (base := _base_of(cls)) is None:
        raise table_error(table, f"the store has no rule like {name}. {ASK_FOR_OPTIMIZER}")
    if group.get("differentiable"):
        cause = f"the store's updates cannot be differentiated, as this {name} asks"
        raise table_error(table, f"{cause}. {ASK_FOR_OPTIMIZER}")
    lr, decay = float(group["lr"]), float(group.get("weight_decay", 0))
    lr = 0 if _LEAST_LR < lr < 0 else lr
    if base is optim.SGD:
        momentum = float(group["momentum"])
        # torch fills the buffer with the whole of the first gradient, and dampens the later ones.
        is_dampened = momentum and state.get("momentum_buffer") is not None
        kept = 1 - float(group["dampening"]) if is_dampened else 1
        nesterov = bool(momentum and group["nesterov"])
        values = Hyperparameters(momentum, nesterov, weight_decay=decay * kept)
        return Rule(Form(embank.SGD, has_momentum=momentum != 0), lr, values, kept)
    eps = float(group["eps"])
    if base in (optim.Adam, optim.AdamW, optim.SparseAdam):
        first, second = group["betas"]
        is_dense = base is not optim.SparseAdam
        values = Hyperparameters(
            beta1=float(first),
            beta2=float(second),
            eps=eps,
            weight_decay=decay if is_dense else 0,
            couples_decay=not group.get("decoupled_weight_decay", base is optim.AdamW),
            scales_eps=is_dense,
        )
        return Rule(Form(embank.Adam, amsgrad=is_dense and bool(group["amsgrad"])), lr, values)
    if decay and base is not optim.Adagrad:
        raise table_error(table, f"the store's {name} has no weight_decay. {ASK_FOR_OPTIMIZER}")
    form = Form(
        embank.Adagrad if base is optim.Adagrad else embank.RowwiseAdagrad,
        # torch reads this option from the constructor alone, whatever a group says.
        initial_accumulator=float(optimizer.defaults["initial_accumulator_value"]),
    )
    lr /= 1 + int(state.get("step", 0)) * float(group["lr_decay"])
    return Rule(form, lr, Hyperparameters(eps=eps, weight_decay=decay))


@functools.cache
def _base_of(cls: type[optim.Optimizer]) -> type[optim.Optimizer] | None:
    """The known optimizer whose step `cls` has or calls. One that replaces it may do anything."""
    own_steps: set[object] = set()
    for base in cls.__mro__:
        if not issubclass(base, optim.Optimizer):
            continue
        if base in _STOCK or (base.__module__, base.__name__) == _TORCHREC_ROWWISE:
            return base if own_steps <= {inspect.unwrap(base.step)} else None
        if "step" in vars(base) and not delegates(base.step):
            own_steps.add(inspect.unwrap(base.step))
    return None
