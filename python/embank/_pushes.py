"""Reads the arguments of a push."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar, cast

from embank._arrays import (
    ArrayLike,
    Floats,
    Ids,
    Owner,
    as_floats,
    as_ids,
    as_matrix,
    as_name,
    on_gpu,
    require_mapping,
)
from embank._batches import Feature, as_feature
from embank._gpu_arrays import Exported
from embank._gpu_calls import gradients_on_gpu
from embank._native import SummedGradient

_Value = TypeVar("_Value")

Tensor: TypeAlias = tuple[str, Floats, Ids | None]
_OnHost: TypeAlias = tuple[Feature, Floats] | tuple[str, SummedGradient]

_DENSE = "dense parameter"


def as_gradients(tables: Mapping[str, Any]) -> tuple[list[_OnHost], list[Exported]]:
    """Splits the gradients into those that C++ reads on the host, and those on a GPU.

    The layers may give sums in place of a pair, unless that table has gradients on a GPU too.
    """
    require_mapping(tables, "the gradients")
    on_host: list[_OnHost] = []
    on_gpus: list[Exported] = []
    for name, entry in tables.items():
        if type(entry) is SummedGradient:
            on_host.append((name, entry))
            continue
        owner = Owner(as_name(name))
        # An empty list still names the table, which then takes a step.
        pairs = (entry or [((), ())]) if isinstance(entry, list) else (entry,)
        any_on_gpu = False
        for pair in pairs:
            if type(pair) is SummedGradient:
                continue
            if not isinstance(pair, (tuple, list)) or len(pair) != 2:
                raise owner.error("a push takes a pair (ids, gradients), or a list of such pairs")
            any_on_gpu = any_on_gpu or on_gpu(pair[1])
        if any_on_gpu and (exported := gradients_on_gpu(name, pairs)):
            on_gpus += exported
            continue
        for pair in pairs:
            if type(pair) is SummedGradient:
                on_host.append((name, pair))
                continue
            feature, shape = as_feature(name, pair[0])
            on_host.append((feature, as_matrix(pair[1], shape, owner, "the gradients")))
    return on_host, on_gpus


def as_tensors(parameters: Mapping[str, ArrayLike], *, gradients: bool = False) -> list[Tensor]:
    require_mapping(parameters, "the dense parameters")
    tensors: list[Tensor] = []
    for name, value in parameters.items():
        # So that a torch model's `named_parameters()`, and their `.grad`s, can be given whole.
        if hasattr(value, "stands_for_table") or (gradients and value is None):
            continue
        owner = Owner(as_name(name, _DENSE), _DENSE)
        pair = gradients and isinstance(value, tuple) and len(value) == 2
        if pair and (isinstance(value[0], list | range) or getattr(value[0], "ndim", 0) > 0):
            rows = as_ids(value[0], owner, "the row ids")
            if rows.ndim != 1:
                raise owner.error(f"the row ids must have one axis, not the shape {rows.shape}")
            tensors.append((name, as_floats(value[1], owner, "the gradients"), rows))
        else:
            tensors.append((name, as_floats(value, owner, "the values"), None))
    return tensors


def per_table(
    given: Any, what: str, kind: type[_Value], convert: Callable[[Any, str], _Value]
) -> tuple[_Value | None, dict[str, _Value], _Value | None]:
    """One value for everything, or a dict by table with the key None for dense parameters."""
    if given is None:
        return None, {}, None
    if not isinstance(given, Mapping):
        return convert(given, what), {}, None
    values = {}
    for name, value in given.items():
        if value is not None:
            # Naming the table costs more than the check, and is needed only for an error.
            is_plain = type(value) is kind and 0 <= cast(float, value) < 2**63
            values[name] = value if is_plain else convert(value, f"{what} for {name!r}")
    dense = values.pop(None, None)
    for name in values:
        as_name(name)
    return None, values, dense
