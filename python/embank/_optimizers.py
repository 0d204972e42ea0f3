"""How a push changes rows. Options left out take the defaults of the framework in `flavor`."""

import json
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from embank import _native
from embank._initializers import Initializer, initializer_from
from embank._options import DEFAULT, Choice, fill, to_json

Flavor: TypeAlias = Literal["torch", "tensorflow"]


@dataclass(frozen=True)
class Optimizer(Choice):
    """The base of the optimizers. `slot_initial` gives a slot a number or an initializer."""

    lr: float = DEFAULT
    _: KW_ONLY
    slot_initial: Mapping[str, float | str | Initializer] = field(default=DEFAULT, hash=False)

    def __post_init__(self) -> None:
        options = json.loads(_native.complete_optimizer(to_json(self, "optimizer")))
        slots = options["slot_initial"]
        options["slot_initial"] = {name: initializer_from(slots[name]) for name in slots}
        options["betas"] = tuple(options.get("betas", ()))
        fill(self, options)


@dataclass(frozen=True)
class SGD(Optimizer):
    """lr 0.01. With momentum it has the slot "momentum"."""

    kind = "sgd"
    momentum: float = DEFAULT
    _: KW_ONLY
    nesterov: bool = DEFAULT
    weight_decay: float = DEFAULT
    flavor: Flavor = DEFAULT


@dataclass(frozen=True, kw_only=True)
class Adagrad(Optimizer):
    """lr 0.01, initial_accumulator 0, eps 1e-10; for "tensorflow" 0.001, 0.1 and 1e-7.

    Its slot is "accumulator".
    """

    kind = "adagrad"
    initial_accumulator: float = DEFAULT
    eps: float = DEFAULT
    weight_decay: float = DEFAULT
    flavor: Flavor = DEFAULT


@dataclass(frozen=True, kw_only=True)
class RowwiseAdagrad(Optimizer):
    """lr 0.01, initial_accumulator 0, eps 1e-8. Its slot "accumulator" has one number a row."""

    kind = "rowwise_adagrad"
    initial_accumulator: float = DEFAULT
    eps: float = DEFAULT


@dataclass(frozen=True, kw_only=True)
class Adam(Optimizer):
    """lr 0.001, betas (0.9, 0.999), eps 1e-8 (1e-7 for "tensorflow"). Weight decay is decoupled.

    Its slots are "m" and "v", and "vmax" with amsgrad.
    """

    kind = "adam"
    betas: tuple[float, float] = DEFAULT
    eps: float = DEFAULT
    weight_decay: float = DEFAULT
    amsgrad: bool = DEFAULT
    flavor: Flavor = DEFAULT


@dataclass(frozen=True, kw_only=True)
class Ftrl(Optimizer):
    """lr 0.001, lr_power -0.5, initial_accumulator 0.1. Its slots: "accumulator" and "linear"."""

    kind = "ftrl"
    lr_power: float = DEFAULT
    initial_accumulator: float = DEFAULT
    l1: float = DEFAULT
    l2: float = DEFAULT
    l2_shrinkage: float = DEFAULT
    beta: float = DEFAULT


class Hyperparameters(NamedTuple):
    """What one push may set in place of the optimizer's options, as it may the lr."""

    momentum: float = 0.0
    nesterov: bool = False
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 0.0
    weight_decay: float = 0.0
    # These two make Adam the dense `torch.optim.Adam`. The first adds the weight decay to the
    # gradient, and the second multiplies eps by the root of the second moment's bias correction.
    couples_decay: bool = False
    scales_eps: bool = False

    @classmethod
    def of(cls, optimizer: Optimizer) -> "Hyperparameters":
        options = {key: value for key, value in vars(optimizer).items() if key in cls._fields}
        if isinstance(optimizer, Adam):
            options["beta1"], options["beta2"] = optimizer.betas
        return cls(**options)


_KINDS = {cls.kind: cls for cls in (SGD, Adagrad, RowwiseAdagrad, Adam, Ftrl)}


def optimizer_from(options: dict[str, Any]) -> Optimizer:
    return _KINDS[options["kind"]](**{k: v for k, v in options.items() if k != "kind"})
