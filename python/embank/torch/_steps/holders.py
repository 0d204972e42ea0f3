"""Keeps track of which optimizers hold which handles, and notices a table that none trains."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

import embank
from embank._provenance import write_paddings
from embank.torch._inputs import table_error
from embank.torch._parameter.base import HandleBase, all_handles
from embank.torch._parameter.handle import TableHandle
from embank.torch._state.optimizers import mark_state_of

Group = dict[str, Any]

# A group's lr when it was made. A table's own rate is scaled as the group's has been since.
FIRST_LR = "embank_first_lr"

# An optimizer that has yet to step its table may be waiting for this many batches.
_MOST_MISSED_STEPS = 48


def held_by(optimizer: torch.optim.Optimizer) -> list[tuple[Group, TableHandle]]:
    """The handles of a stock optimizer, after it has given up those that it must not train."""
    held = []
    for group in optimizer.param_groups:
        for handle in [each for each in group["params"] if type(each) is TableHandle]:
            training = handle.training
            if training.is_owned():
                _release(optimizer, handle)
                continue
            if optimizer not in training.holders:
                _add_holder(optimizer, handle)
                mark_state_of(optimizer)
                training.was_stepped = False
                group.setdefault(FIRST_LR, _number(group.get("initial_lr", group.get("lr"))))
            held.append((group, handle))
    return held


def take_over(optimizer: torch.optim.Optimizer, handles: Iterable[TableHandle]) -> None:
    """For an `embank.torch.Optimizer`. No other then steps, zeroes or unscales these handles."""
    for handle in handles:
        training = handle.training
        for other in list(training.holders):
            if not pushes_itself(other):
                _release(other, handle)
        _add_holder(optimizer, handle)
        training.is_owned = functools.partial(_has_owner, training.holders)


def pushes_itself(optimizer: torch.optim.Optimizer) -> bool:
    return hasattr(optimizer, "_pushes_itself")


def delegates(step: Callable[..., Any]) -> bool:
    """Whether an optimizer's `step` calls another, as a wrapper or `super().step()` does."""
    code = getattr(inspect.unwrap(step), "__code__", None)
    return code is not None and "step" in code.co_names


def note_replaced(handle: TableHandle, weight: torch.Tensor) -> None:
    """`convert` calls this, so that an optimizer that still holds the old `weight` is noticed."""
    handle.training.replaces = weakref.ref(weight)


def check_none_is_left_behind(optimizer: torch.optim.Optimizer) -> None:
    """Before a stock optimizer's step. Raises if a table's gradient grows, and nobody takes it."""
    for handle in all_handles():
        gradient, training = handle.gradient, handle.training
        if gradient is None or gradient.passes == gradient.passes_at_step:
            continue
        if training.was_stepped and training.holders:
            continue
        if optimizer in training.holders:
            _check_tie_is_whole(optimizer, handle)
            continue
        gradient.passes_at_step = gradient.passes
        gradient.missed_steps += 1
        if cause := _neglect(optimizer, handle, gradient.missed_steps):
            handle.gradient = None
            raise table_error(handle.table, f"it is not being trained: {cause}")


def watch_new_optimizers() -> None:
    """torch has no hook for this, and by its first step a group's lr may have been changed."""
    add = torch.optim.Optimizer.add_param_group

    @functools.wraps(add)
    def add_param_group(self: torch.optim.Optimizer, param_group: Group) -> None:
        add(self, param_group)
        if TableHandle in map(type, param_group["params"]) and not pushes_itself(self):
            held_by(self)

    torch.optim.Optimizer.add_param_group = add_param_group  # type: ignore[method-assign]


def _add_holder(optimizer: torch.optim.Optimizer, handle: TableHandle) -> None:
    handle.training.holders.add(optimizer)
    if isinstance(handle.source, embank.Store):
        write_paddings(handle.source, handle.table)


def _neglect(optimizer: torch.optim.Optimizer, handle: HandleBase, missed: int) -> str | None:
    freeze = "or freeze its layer with requires_grad_(False)"
    if handle.training.holders:
        if missed <= _MOST_MISSED_STEPS:
            return None
        return (
            f"its gradients have piled up for {_MOST_MISSED_STEPS} steps of the dense weights, and "
            f"its own optimizer has taken none. Step that one too, {freeze}"
        )
    if _holds_replaced_weight(optimizer, handle):
        return "the optimizer still holds the weight that convert replaced. Make it after convert"
    if missed < 2:
        return None
    return (
        "its gradients pile up while the dense weights step, and no optimizer holds its layer's "
        f"parameter. Give an optimizer all of model.parameters(), {freeze}"
    )


def _check_tie_is_whole(optimizer: torch.optim.Optimizer, handle: HandleBase) -> None:
    if _holds_replaced_weight(optimizer, handle):
        handle.gradient = None
        raise table_error(
            handle.table,
            "the optimizer also holds the weight that convert replaced, so a module that convert "
            "did not see is no longer tied to it. Give convert one module that contains them all",
        )


def _holds_replaced_weight(optimizer: torch.optim.Optimizer, handle: HandleBase) -> bool:
    old = handle.training.replaces()
    return any(each is old for group in optimizer.param_groups for each in group["params"])


def _has_owner(holders: Iterable[torch.optim.Optimizer]) -> bool:
    return any(map(pushes_itself, holders))


def _release(optimizer: torch.optim.Optimizer, handle: TableHandle) -> None:
    handle.training.holders.discard(optimizer)
    handle.training.was_stepped = False
    optimizer.state.pop(handle, None)
    for group in optimizer.param_groups:
        for index in reversed(range(len(group["params"]))):
            if group["params"][index] is handle:
                del group["params"][index]
                if "param_names" in group:
                    del group["param_names"][index]
        if TableHandle not in map(type, group["params"]):
            group.pop(FIRST_LR, None)


def _number(lr: Any) -> float | None:
    """A copy, since schedulers edit a rate that is a tensor in place."""
    return None if lr is None else float(lr)
