"""Which slots an optimizer has, and which optimizer has a given set of slots."""

from collections.abc import Mapping
from typing import Any

from embank import _native
from embank._optimizers import Optimizer
from embank._options import to_json

# One optimizer for each set of slots. With a dim of 1 both Adagrads fit, and the first is taken.
_CANDIDATES: list[dict[str, Any]] = [
    {"kind": "sgd"},
    {"kind": "sgd", "momentum": 0.9},
    {"kind": "adagrad"},
    {"kind": "rowwise_adagrad"},
    {"kind": "adam"},
    {"kind": "adam", "amsgrad": True},
    {"kind": "ftrl"},
]


def slot_widths(optimizer: Optimizer | Mapping[str, Any], dim: int) -> dict[str, int]:
    return _native.slot_widths(to_json(optimizer), dim)


def optimizer_with(widths: Mapping[str, int], dim: int) -> dict[str, Any] | None:
    """The options of an optimizer whose slots have these names and widths, if there is one."""
    return next((dict(each) for each in _CANDIDATES if slot_widths(each, dim) == widths), None)


SLOT_NAMES = {name for optimizer in _CANDIDATES for name in slot_widths(optimizer, 1)}
