"""Catches the gradients of pulled rows during `backward`, and gives them to their handles."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch

from embank import _native
from embank.torch._inputs import table_error
from embank.torch._lookups import Lookup
from embank.torch._parameter.base import HandleBase
from embank.torch._parameter.dispatch import never_compiled
from embank.torch._parameter.gradient import AnyEntry, Entry, SummedEntry
from embank.torch._ranks.group import has_group, ranks_of_running_ddp, world_size

# Where some rows came from. Without a pulled feature, their gradient is kept as it comes.
Source = tuple[HandleBase, Lookup, _native.PulledFeature | None]

_last_backward = -1


def last_backward() -> int:
    """The number of the latest backward pass in this process that reached a table."""
    return _last_backward


def watch(
    rows: list[torch.Tensor],
    sources: Sequence[Source],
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
        (rows, sources, handles, version, [layer] * len(rows)), *leaves
    )
    return watched


def can_watch_ahead() -> bool:
    """Not with several ranks: DDP would count a layer as used that is then not called."""
    return torch.is_grad_enabled() and world_size() == 1 and ranks_of_running_ddp() is None


def watch_ahead(
    rows: list[torch.Tensor], sources: Sequence[Source], layers: list[int], version: int
) -> Sequence[torch.Tensor]:
    """One node for the rows of several layers, whose gradients are then summed in parallel."""
    handles = list({id(handle): handle for handle, _, _ in sources}.values())
    watched: Sequence[torch.Tensor] = _Watch.apply(
        (rows, sources, handles, version, layers), *handles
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
        rows, ctx.sources, ctx.handles, ctx.version, ctx.layers = pull
        ctx.set_materialize_grads(False)  # Zeros would be an update, under momentum or decay.
        return tuple(rows)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        global _last_backward
        _last_backward = backward = torch._C._current_graph_task_id()
        # It is False under `backward(inputs=...)` and `autograd.grad`, which leave some leaves out.
        reaches_all = torch.autograd._is_checkpoint_valid()  # type: ignore[no-untyped-call]
        nodes = () if reaches_all else ctx.next_functions
        with torch._C.DisableTorchFunctionSubclass():
            wanted = {
                id(handle)
                for index, handle in enumerate(ctx.handles)
                if handle.requires_grad and (reaches_all or _is_wanted(nodes[index][0]))
            }
        if _is_autograd_compiled():
            cause = "compiled autograd would lose its gradient. Compile the model without it"
            raise table_error(ctx.handles[0].table, cause)
        reached = [
            (source, gradient, layer)
            for source, gradient, layer in zip(ctx.sources, gradients, ctx.layers, strict=True)
            if gradient is not None and id(source[0]) in wanted
        ]
        for (source, gradient, layer), sums in zip(reached, _summed(reached), strict=True):
            handle, lookup, _ = source
            if sums is None:
                flat, rows = lookup.to_push(_plain(gradient))
                entry: AnyEntry = Entry(flat, rows, layer, backward)
            else:
                entry = SummedEntry(sums, layer, backward)
            handle.record(entry, ctx.version)
            if gradient.requires_grad:
                handle.ensure_gradient().has_graph = True
        anchors = [None] * (len(ctx.needs_input_grad) - len(ctx.handles) - 1)
        # Autograd would copy each empty tensor, which only DDP, `autograd.grad` and a handle's
        # own hooks wait for.
        is_seen = not reaches_all or has_group()
        shown = [h.empty if is_seen or h.training.has_hooks else None for h in ctx.handles]
        return None, *shown, *anchors


def _plain(gradient: torch.Tensor) -> torch.Tensor:
    rows = gradient.detach() if gradient.requires_grad else gradient
    return rows.to_dense() if rows.is_sparse else rows


def _summed(reached: list[tuple[Source, torch.Tensor, int]]) -> list[_native.SummedGradient | None]:
    """Each gradient's sums by id, or None for one that is to be copied instead.

    One that is not finite is copied too, for a loss scaler to find or for the push to refuse.
    """
    to_sum = []
    for (_, lookup, feature), gradient, _ in reached:
        if feature is None or not gradient.is_cpu or type(gradient) is not torch.Tensor:
            return [None] * len(reached)
        to_sum.append((feature, torch._C._to_dlpack(_as_matrix(gradient)), lookup.padding))
    return _native.sum_ahead(to_sum)


def _as_matrix(gradient: torch.Tensor) -> torch.Tensor:
    """Float32 rows that are each in one piece, as the columns of a `torch.cat` already are."""
    rows = _plain(gradient)
    if rows.ndim != 2:
        rows = rows.reshape(-1, rows.shape[-1])
    is_lazy = rows.is_neg() or rows._is_zerotensor()  # Its memory does not hold its values.
    if is_lazy or rows.dtype is not torch.float32 or rows.stride(1) != 1:
        return rows.new_empty(rows.shape, dtype=torch.float32).copy_(rows)
    return rows


def _is_autograd_compiled() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(getattr(module, "in_compiled_autograd_region", False))


def _is_wanted(accumulator: Any) -> bool:
    """False for a handle that `backward(inputs=...)` or `autograd.grad` leaves out."""
    try:
        return accumulator is not None and torch._C._will_engine_execute_node(accumulator)
    except RuntimeError:
        return True  # It is raised for just those leaves that `autograd.grad` was asked about.
