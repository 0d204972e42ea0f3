"""Puts marks into a stock optimizer's `state_dict`, since its tables' slots are in the store."""

from collections.abc import Iterator
from typing import Any

import torch

from embank.torch._parameter.handle import TableHandle
from embank.torch._state.modules import marks_of_handles, other_rows_error, with_other_rows

_KEY = "embank_marks"


def mark_state_of(optimizer: torch.optim.Optimizer) -> None:
    """A copy or a pickle of an optimizer has no hooks, and needs this call again."""
    # A wrapper that skips torch's constructor, as TorchRec's do, has no place for such hooks.
    hooks = getattr(optimizer, "_optimizer_state_dict_post_hooks", None)
    if hooks is not None and _save not in hooks.values():
        optimizer.register_state_dict_post_hook(_save)
        optimizer.register_load_state_dict_pre_hook(_load)


def _numbered(
    optimizer: torch.optim.Optimizer, state: dict[str, Any]
) -> Iterator[tuple[Any, TableHandle]]:
    """Each handle with its number in `state`. torch itself refuses groups that do not fit."""
    for own, saved in zip(optimizer.param_groups, state["param_groups"], strict=False):
        for parameter, number in zip(own["params"], saved["params"], strict=False):
            if type(parameter) is TableHandle:
                yield number, parameter


def _save(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    if handles := dict(_numbered(optimizer, state)):
        marks = marks_of_handles(handles.values())
        state[_KEY] = {number: marks[id(handle)].hex() for number, handle in handles.items()}


def _load(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    # Before its first step there is nothing to go with. Wrappers then save and load a state to move
    # it to a device, while other workers may be pushing.
    saved = state.get(_KEY, {})
    marks = {
        handle: bytes.fromhex(saved[number])
        for number, handle in _numbered(optimizer, state)
        if number in saved
        and (_has_stepped(state["state"].get(number)) or _has_stepped(optimizer.state.get(handle)))
    }
    if refused := with_other_rows(marks):
        raise other_rows_error("this optimizer's state", refused, f"delete its key {_KEY!r}")


def _has_stepped(state: dict[str, Any] | None) -> bool:
    return bool(state and state.get("step"))
