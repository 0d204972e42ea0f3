"""Makes the step of any torch optimizer train the tables whose handles it holds.

The push comes first, so that the dense weights stay as they are if it is refused.
"""

import functools
from typing import Any, cast

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import embank
from embank.torch._dispatch import never_compiled
from embank.torch._handle import TableHandle
from embank.torch._holders import (
    Group,
    check_none_is_left_behind,
    held_by,
    pushes_itself,
    watch_new_optimizers,
)
from embank.torch._inputs import table_error
from embank.torch._push import has_overflowed, push_step
from embank.torch._stock_step import StockStep

_Call = tuple[tuple[Any, ...], dict[str, Any]]


@functools.cache
def hook_optimizers() -> None:
    """The first layer calls this, so that a program with none runs no hook."""
    watch_new_optimizers()
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


@never_compiled
def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> _Call | None:
    if pushes_itself(optimizer):
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    # torch gives both hooks of a call the same `kwargs`, which tells it from a nested call.
    if not callable(closure):
        _step_tables(optimizer, kwargs)
        return None
    stepped: list[TableHandle] = []

    @never_compiled
    def closure_and_push() -> Any:
        if stepped:
            cause = f"{type(optimizer).__name__} evaluates the loss several times in a step"
            advice = "Give it dense_parameters(model), and the tables another optimizer"
            raise table_error(stepped[0].table, f"{cause}, but rows are updated once. {advice}")
        loss = closure()
        stepped.extend(_step_tables(optimizer, kwargs))
        return loss

    if len(args) > 1:
        return (args[0], closure_and_push, *args[2:]), kwargs
    kwargs["closure"] = closure_and_push
    return args, kwargs


@never_compiled
def _after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    for group in () if pushes_itself(optimizer) else optimizer.param_groups:
        for each in group["params"]:
            if type(each) is TableHandle and each.training.hidden_by is kwargs:
                each.training.hidden_by = None


def _step_tables(optimizer: torch.optim.Optimizer, call: object) -> list[TableHandle]:
    """Gives the handles that it has stepped, and hidden from the dense update."""
    held = [
        (group, handle)
        for group, handle in held_by(optimizer)
        if handle.training.hidden_by is None  # Or else an optimizer around this one has it.
        and (handle.gradient is not None or handle.requires_grad)
    ]
    check_none_is_left_behind(optimizer)
    by_store: dict[embank.Store, list[tuple[Group, TableHandle]]] = {}
    for group, handle in held:
        by_store.setdefault(cast(embank.Store, handle.source), []).append((group, handle))
    for store, own in () if has_overflowed(optimizer) else by_store.items():
        step = StockStep(optimizer, store, own)
        try:
            with torch.no_grad():
                push_step(optimizer, store, step.tables, step.rates, {}, step.factors)
        except embank.Error:
            for _, handle in own:
                handle.gradient = None  # It would be refused again, and spoil every later one.
            raise
        step.count()
    for _, handle in held:
        handle.training.hidden_by = call
    return [handle for _, handle in held]
