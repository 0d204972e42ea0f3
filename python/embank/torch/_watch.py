"""Catches the gradients of pulled rows during `backward`, and gives them to their handles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from embank.torch._gradient import Entry
from embank.torch._lookups import Lookup

if TYPE_CHECKING:
    from embank.torch._handle import TableHandle

_last_backward = -1


def last_backward() -> int:
    """The number of the latest backward pass in this process that reached a table."""
    return _last_backward


def watch(
    rows: list[torch.Tensor],
    sources: list[tuple[TableHandle, Lookup]],
    handles: list[TableHandle],
    version: int,
    layer: int = 0,
) -> Sequence[torch.Tensor]:
    """`rows`, all on one device, as tensors whose gradients go to the handles of `sources`.

    All of `handles` take part in the graph, so that DDP counts a collection's tables as used.
    """
    leaves: list[torch.Tensor] = list(handles)
    if not rows[0].is_cpu:
        # Backward runs on the forward's stream, and the caller then waits only for the streams of
        # leaves, so one leaf must be on the device of the rows.
        leaves.append(torch.empty(0, device=rows[0].device, requires_grad=True))
    # An input that came back as an output would be a view, and could not be edited in place.
    watched: Sequence[torch.Tensor] = _Watch.apply(
        (rows, sources, handles, version, layer), *leaves
    )
    return watched


class _Watch(torch.autograd.Function):
    """One node of the graph for a whole pull."""

    @staticmethod
    def forward(ctx: Any, pull: tuple[Any, ...], *_: torch.Tensor) -> tuple[torch.Tensor, ...]:
        rows, ctx.sources, ctx.handles, ctx.version, ctx.layer = pull
        ctx.set_materialize_grads(False)  # Zeros would be an update, under momentum or decay.
        return tuple(rows)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        global _last_backward
        _last_backward = backward = torch._C._current_graph_task_id()
        with torch._C.DisableTorchFunctionSubclass():
            wanted = {
                id(handle)
                for handle, (node, _) in zip(ctx.handles, ctx.next_functions, strict=False)
                if handle.requires_grad and _is_wanted(node)
            }
        for (handle, lookup), gradient in zip(ctx.sources, gradients, strict=True):
            if gradient is not None and id(handle) in wanted:
                rows = gradient.detach() if gradient.requires_grad else gradient
                handle.record(Entry(*lookup.to_push(rows), ctx.layer, backward), ctx.version)
        anchors = [None] * (len(ctx.needs_input_grad) - len(ctx.handles) - 1)
        return None, *[handle.empty for handle in ctx.handles], *anchors


def _is_wanted(accumulator: Any) -> bool:
    """False for a handle that `backward(inputs=...)` or `autograd.grad` leaves out."""
    try:
        return accumulator is not None and torch._C._will_engine_execute_node(accumulator)
    except RuntimeError:
        return True  # It is raised for just those leaves that `autograd.grad` was asked about.
