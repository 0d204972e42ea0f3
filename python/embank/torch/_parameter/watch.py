"""Catches the gradients of pulled rows during `backward`, and gives them to their handles."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch

from embank.torch._inputs import table_error
from embank.torch._lookups import Lookup
from embank.torch._parameter.base import HandleBase
from embank.torch._parameter.dispatch import never_compiled
from embank.torch._parameter.gradient import Entry
from embank.torch._ranks.group import ranks_of_running_ddp, world_size

_last_backward = -1


def last_backward() -> int:
    """The number of the latest backward pass in this process that reached a table."""
    return _last_backward


def watch(
    rows: list[torch.Tensor],
    sources: Sequence[tuple[HandleBase, Lookup]],
    handles: Sequence[HandleBase],
    version: int,
    layer: int = 0,
) -> Sequence[torch.Tensor]:
    """`rows`, all on one device, as tensors whose gradients go to the handles of `sources`.

    All of `handles` take part in the graph, so that DDP counts a collection's tables as used.
    """
    if (ranks := ranks_of_running_ddp()) is not None and ranks != world_size():
        _refuse_subgroup(handles, ranks)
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


def _refuse_subgroup(handles: Sequence[HandleBase], ranks: int) -> None:
    for handle in handles:
        if handle.training.sync is not False:
            raise table_error(
                handle.table,
                f"its rows are trained by all {world_size()} ranks together, but this DDP has only "
                f"{ranks}. Launch each group as a job of its own, or let each rank push on its own "
                "with embank.torch.Optimizer(model, average=False, sync=False)",
            )


class _Watch(torch.autograd.Function):
    """One node of the graph for a whole pull."""

    @staticmethod
    def forward(ctx: Any, pull: tuple[Any, ...], *_: torch.Tensor) -> tuple[torch.Tensor, ...]:
        rows, ctx.sources, ctx.handles, ctx.version, ctx.layer = pull
        ctx.set_materialize_grads(False)  # Zeros would be an update, under momentum or decay.
        return tuple(rows)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        global _last_backward
        _last_backward = backward = torch._C._current_graph_task_id()
        with torch._C.DisableTorchFunctionSubclass():
            wanted = {
                id(handle)
                for handle, (node, _) in zip(ctx.handles, ctx.next_functions, strict=False)
                if handle.requires_grad and _is_wanted(node)
            }
        if _is_autograd_compiled():
            cause = "compiled autograd would lose its gradient. Compile the model without it"
            raise table_error(ctx.handles[0].table, cause)
        for (handle, lookup), gradient in zip(ctx.sources, gradients, strict=True):
            if gradient is not None and id(handle) in wanted:
                rows = gradient.detach() if gradient.requires_grad else gradient
                rows = rows.to_dense() if rows.is_sparse else rows
                flat, rows = lookup.to_push(rows)
                handle.record(Entry(flat, rows, ctx.layer, backward), ctx.version)
                if gradient.requires_grad:
                    handle.ensure_gradient().has_graph = True
        anchors = [None] * (len(ctx.needs_input_grad) - len(ctx.handles) - 1)
        return None, *[handle.empty for handle in ctx.handles], *anchors


def _is_autograd_compiled() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(module, "in_compiled_autograd_region", False))


def _is_wanted(accumulator: Any) -> bool:
    """False for a handle that `backward(inputs=...)` or `autograd.grad` leaves out."""
    try:
        return accumulator is not None and torch._C._will_engine_execute_node(accumulator)
    except RuntimeError:
        return True  # It is raised for just those leaves that `autograd.grad` was asked about.
