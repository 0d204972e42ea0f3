"""Keeps the optimizers that torch's `_apply_optimizer_in_backward` has attached to a weight."""

import importlib

import torch

from embank.torch._parameter.handle import TableHandle


def carry_over(weight: torch.Tensor, handle: TableHandle) -> None:
    """Makes those of `weight` step `handle` instead. A scheduler that holds one still drives it."""
    optimizers = getattr(weight, "_in_backward_optimizers", [])
    if not optimizers or not handle.requires_grad:
        return
    # It is slow to import, and whoever attached the optimizers has paid for that.
    in_backward = importlib.import_module("torch.distributed.optim.apply_optimizer_in_backward")
    hooked = weight in in_backward.param_to_optim_hook_handle_map
    for optimizer, options in zip(optimizers, vars(weight)["_optimizer_kwargs"], strict=True):
        in_backward._apply_optimizer_in_backward(type(optimizer), [handle], options, hooked)
        fresh = handle._in_backward_optimizers.pop()
        optimizer.param_groups[0]["params"], optimizer.state = [handle], fresh.state
        handle._in_backward_optimizers.append(optimizer)
