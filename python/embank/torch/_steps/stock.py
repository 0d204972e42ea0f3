"""Makes the step of any torch optimizer train the tables whose handles it holds.

The push comes first, so that the dense weights stay as they are if it is refused.
"""

import functools
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import embank
from embank.torch._inputs import table_error
from embank.torch._parameter.dispatch import callers, never_compiled
from embank.torch._parameter.handle import TableHandle
from embank.torch._steps.holders import (
    Group,
    check_none_is_left_behind,
    delegates,
    held_by,
    pushes_itself,
    watch_new_optimizers,
)
from embank.torch._steps.in_backward import defer_step
from embank.torch._steps.push import has_overflowed, push_step
from embank.torch._steps.stock_step import StockStep

_Call = tuple[tuple[Any, ...], dict[str, Any]]

_HOOK_ID = -1  # torch numbers the hooks of an optimizer from 0 up.


@functools.cache
def hook_optimizers() -> None:
    """The first layer calls this, so that a program with none runs no hook."""
    watch_new_optimizers()
    register_optimizer_step_pre_hook(_hook_step)


@never_compiled
def _hook_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """Puts our hooks next to the update, so that the program's own still see the gradients."""
    if pushes_itself(optimizer):
        return
    before: Any = optimizer._optimizer_step_pre_hooks  # Both are ordered dicts.
    after: Any = optimizer._optimizer_step_post_hooks
    before[_HOOK_ID], after[_HOOK_ID] = _before_step, _after_step
    before.move_to_end(_HOOK_ID)
    after.move_to_end(_HOOK_ID, last=False)


def _leaves_tables_to_inner_step(optimizer: torch.optim.Optimizer) -> bool:
    """A wrapper or a subclass may edit gradients or rates, or skip the step that it calls."""
    if not delegates(type(optimizer).step) or not held_by(optimizer):
        return False
    # Only torch's wrapper of `step` knows which class's method is about to run.
    running = (frame.f_locals for frame in callers() if frame.f_code.co_name == "wrapper")
    if not delegates(next(each["func"] for each in running if "pre_hook" in each)):
        return False
    base: Any
    for base in type(optimizer).__mro__:
        # torch hooks the step of a class only once it has made an instance of just that class.
        step = vars(base).get("step")
        is_kind = issubclass(base, torch.optim.Optimizer) and base is not torch.optim.Optimizer
        if is_kind and step and not hasattr(step, "hooked"):
            base.step = torch.optim.Optimizer.profile_hook_step(step)
            base.step.hooked = True
    return True


@never_compiled
def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> _Call | None:
    if _leaves_tables_to_inner_step(optimizer):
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
    for group in optimizer.param_groups:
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
    if defer_step(optimizer, held):
        held[0][1].training.hidden_by = call
        return [held[0][1]]
    check_none_is_left_behind(optimizer)
    by_store: dict[Any, list[tuple[Group, TableHandle]]] = {}
    for group, handle in held:
        by_store.setdefault(handle.source, []).append((group, handle))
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
    with torch._C.DisableTorchFunctionSubclass():
        for _, handle in held:
            handle.training.hidden_by = call
            handle._grad = None  # A compiled step looks at the empty one that autograd has left.
    return [handle for _, handle in held]
