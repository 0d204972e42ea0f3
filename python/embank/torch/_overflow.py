"""Makes the ranks' `GradScaler`s agree on an overflow of row gradients.

DDP shares dense gradients, so every rank sees an overflow in them. Row gradients stay on their
rank. A scaler shows an optimizer only a copy of its overflow flag. So the flag itself is captured
while the scaler checks the gradients, and is set later if any rank reports an overflow.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from embank.torch._ranks import true_on_any_rank, world_size


class _FlagRecorder(torch.Tensor):
    flags: list[torch.Tensor]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch._amp_foreach_non_finite_check_and_unscale_:
            gradients, flag = args[:2]
            for gradient in gradients:
                if isinstance(gradient, cls):
                    gradient.flags[:] = [flag]
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def record_overflow_flag(gradient: torch.Tensor, flags: list[torch.Tensor]) -> torch.Tensor:
    """Wraps `gradient`, if there are several ranks, so that a scaler's flag ends up in `flags`."""
    if world_size() == 1:
        return gradient
    recorder = gradient.as_subclass(_FlagRecorder)
    recorder.flags = flags
    return recorder


def overflow_on_any_rank(found: torch.Tensor, flags: list[torch.Tensor]) -> bool:
    """`found` is this rank's own answer. Every rank must call it."""
    if world_size() == 1:
        return bool(found)
    if not true_on_any_rank(found):
        return False
    if not flags:
        warnings.warn(
            "this scaler cannot be told of another rank's overflow, so the scales may differ",
            RuntimeWarning,
            stacklevel=1,
        )
    for flag in flags:
        flag.fill_(1)
    return True
