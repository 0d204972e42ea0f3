"""Finds the initializer that draws rows as a function like `nn.init.uniform_` fills a matrix."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import embank

# Beyond this many deviations lie two draws in a billion, so a cut there changes nothing.
_FAR = 6


def initializer_like(
    init_fn: Callable[[torch.Tensor], object], weight: torch.Tensor
) -> embank.Initializer | str:
    """The initializer for a meta-device `weight`, or else the reason why there is none."""
    function, keywords = init_fn, {}
    if isinstance(init_fn, functools.partial) and not init_fn.args:
        function, keywords = init_fn.func, init_fn.keywords
    try:
        # It returns at once for a meta tensor, so watching it would show nothing.
        if function is torch.nn.init.trunc_normal_:
            found = _truncated_normal(keywords)
        else:
            found = _watched(init_fn, torch.empty_like(weight))
    except Exception as error:
        return f"its init_fn does not run on the meta device ({error})"
    return found or "its init_fn does not draw every number from one distribution that embank has"


def _truncated_normal(keywords: dict[str, Any]) -> embank.Initializer | None:
    given = inspect.signature(torch.nn.init.trunc_normal_).bind(None, **keywords)
    given.apply_defaults()
    mean, std, low, high = (given.arguments[name] for name in ("mean", "std", "a", "b"))
    cuts = round((mean - low) / std, 6), round((high - mean) / std, 6)
    if cuts == (2, 2):
        return embank.TruncatedNormal(mean, std)
    return embank.Normal(mean, std) if min(cuts) >= _FAR else None


def _watched(
    init_fn: Callable[[torch.Tensor], object], probe: torch.Tensor
) -> embank.Initializer | None:
    watch = _LastFill(probe.shape)
    with torch.no_grad(), watch:
        init_fn(probe)
    return watch.initializer


def _uniform(low: float = 0.0, high: float = 1.0) -> embank.Initializer:
    return embank.Constant(low) if low == high else embank.Uniform(low, high)


def _normal(mean: float = 0.0, std: float = 1.0) -> embank.Initializer:
    return embank.Constant(mean) if std == 0 else embank.Normal(mean, std)


_FILLS: dict[Any, Callable[..., embank.Initializer]] = {
    torch.ops.aten.uniform_.default: _uniform,
    torch.ops.aten.normal_.default: _normal,
    torch.ops.aten.fill_.Scalar: embank.Constant,
    torch.ops.aten.zero_.default: embank.Zeros,
}


class _LastFill(TorchDispatchMode):
    """Has an `initializer` as long as the last write has filled a whole matrix of `shape`."""

    def __init__(self, shape: torch.Size) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.initializer: embank.Initializer | None = None
        self._shape = shape

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func._schema.is_mutable:
            whole = func in _FILLS and args[0].shape == self._shape
            self.initializer = _FILLS[func](*args[1:]) if whole else None
        return func(*args, **(kwargs or {}))
