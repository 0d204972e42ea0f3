"""Which slots an optimizer has, and which optimizer has these slots."""

from collections.abc import Mapping
from typing import Any

from embank._optimizers import SGD, Adam, Ftrl, Optimizer, RowwiseAdagrad

_OPTIMIZERS: dict[tuple[str, ...], dict[str, Any]] = {
    (): {"kind": "sgd"},
    ("momentum",): {"kind": "sgd", "momentum": 0.9},
    ("accumulator",): {"kind": "adagrad"},
    ("m", "v"): {"kind": "adam"},
    ("m", "v", "vmax"): {"kind": "adam", "amsgrad": True},
    ("accumulator", "linear"): {"kind": "ftrl"},
}

SLOT_NAMES = {name for names in _OPTIMIZERS for name in names}


def optimizer_with(widths: Mapping[str, int], dim: int) -> dict[str, Any] | None:
    """The options of an optimizer whose slots have these names and widths, if there is one."""
    if dim > 1 and widths == {"accumulator": 1}:
        return {"kind": "rowwise_adagrad"}
    options = _OPTIMIZERS.get(tuple(sorted(widths)))
    return dict(options) if options and set(widths.values()) <= {dim} else None


def slot_widths(optimizer: Optimizer, dim: int) -> dict[str, int]:
    if isinstance(optimizer, SGD):
        return {"momentum": dim} if optimizer.momentum else {}
    if isinstance(optimizer, Adam):
        return dict.fromkeys(("m", "v", "vmax") if optimizer.amsgrad else ("m", "v"), dim)
    if isinstance(optimizer, Ftrl):
        return {"accumulator": dim, "linear": dim}
    return {"accumulator": 1 if isinstance(optimizer, RowwiseAdagrad) else dim}
