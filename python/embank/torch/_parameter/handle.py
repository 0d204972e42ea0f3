"""The parameter that stands for a table, so that torch sees it like any other weight."""

from __future__ import annotations

import copy
import dataclasses
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

import embank
from embank._layer_tables import Source
from embank.torch._inputs import table_error
from embank.torch._parameter.base import HandleBase, Training
from embank.torch._parameter.dispatch import (
    as_plain_tensors,
    call_name,
    hide_from_compiler,
    instances,
    is_housekeeping,
    never_compiled,
    undispatched,
)
from embank.torch._parameter.gradient import Gradient
from embank.torch._parameter.matrix import MatrixRows, WeightView, call_on_matrices
from embank.torch._parameter.row_gradient import RowGradient, assign_gradient
from embank.torch._ranks.group import is_asked_by_ddp, world_size
from embank.torch._state.copies import RowsView

# These compute with `numel()`. Others count or allocate by it, and a table takes no memory here.
_NEED_NUMEL = ("torch.nn.init", "torch.nn.utils.convert_parameters", "torch.optim.lbfgs")


class TableHandle(HandleBase, MatrixRows):
    """A layer's parameter for a table. Torch's calls on it reach the rows and their gradient."""

    def __new__(cls, *_: Any, **__: Any) -> TableHandle:
        raise embank.InvalidArgumentError(
            "a table's parameter cannot be made from a tensor, since its rows are in the store. "
            "Load the weights before convert, or with the model's load_state_dict"
        )

    @staticmethod
    def of(source: Source, table: str, empty: torch.Tensor, requires_grad: bool) -> TableHandle:
        with torch.inference_mode(False):
            empty = empty.clone()
            handle: TableHandle = torch.Tensor._make_subclass(TableHandle, empty, requires_grad)
        handle.source, handle.table, handle.empty = source, table, empty
        handle.gradient, handle.training, handle.blank = None, Training(), None
        handle.views = weakref.WeakValueDictionary()
        handle.rows_view = RowsView(source, table)
        handle._register()
        return handle

    @property
    def grad(self) -> torch.Tensor | None:
        if self.training.hidden_by is not None:
            return None
        if self.gradient is None and not (world_size() > 1 and self.requires_grad):
            return None
        return RowGradient.of(self, self.gradient or self.ensure_gradient())

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        if value is None:
            self.gradient = None
        elif not isinstance(value, RowGradient) or value.gradient is not self.gradient:
            old = self.ensure_gradient()
            # A new object, since the program may still hold the old gradient.
            new = Gradient(old.no_rows, list(old.entries), old.sums, old.version)
            new.exchanged_after, new.counts_ids = old.exchanged_after, old.counts_ids
            assign_gradient(self, new, value)
            self.gradient = new

    @grad.deleter
    def grad(self) -> None:
        self.gradient = None

    @property
    def _in_backward_optimizers(self) -> list[torch.optim.Optimizer]:
        """torch's `_apply_optimizer_in_backward` sets this.

        DDP would move such steps after its all-reduce, but the ranks' pushes need none.
        """
        if self.training.in_backward is None or is_asked_by_ddp():
            raise AttributeError("_in_backward_optimizers")
        return self.training.in_backward

    @_in_backward_optimizers.setter
    def _in_backward_optimizers(self, optimizers: list[torch.optim.Optimizer]) -> None:
        self.training.in_backward, self.training.has_hooks = optimizers, True

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = call_name(func)
        if func is torch.autograd.backward:
            return undispatched(func)(*args, **kwargs)
        if name is None:
            result = as_plain_tensors(func, args, kwargs)
            if args and type(args[0]) is TableHandle and args[0].is_read_only:
                as_plain_tensors(torch.Tensor.requires_grad_, (args[0], False), {})
            return result
        if func is torch.autograd.grad:
            return _gradients_of(*args, **kwargs)
        if is_housekeeping(lambda: all(h.is_small_matrix() for h in instances(args, TableHandle))):
            if name == "data=":
                return None if args[1] is args[0] else args[0].move(lambda _: args[1])
            return as_plain_tensors(func, args, kwargs)
        return call_on_matrices(func, name, types, args, kwargs)

    def numel(self) -> int:
        return self.span.numel() if sys._getframe(1).f_globals.get("__name__") in _NEED_NUMEL else 0

    nelement = numel

    def register_hook(self, hook: Callable[[torch.Tensor], torch.Tensor | None]) -> Any:
        """`hook` gets the gradient of each backward pass, like `.grad`, and may replace it."""
        own, self.training.has_hooks = weakref.ref(self), True

        @never_compiled
        def on_rows(_: torch.Tensor) -> None:
            if (handle := own()) is not None:
                _run_hook(handle, hook)

        return as_plain_tensors(torch.Tensor.register_hook, (self, on_rows), {})

    def register_post_accumulate_grad_hook(self, hook: Callable[[torch.Tensor], None]) -> Any:
        """A pass that reaches only other tables of a pull skips `hook`, unless ranks may wait."""

        def if_reached(handle: TableHandle) -> None:
            is_reached = handle.training.reached_in == torch._C._current_graph_task_id()
            return hook(handle) if is_reached or world_size() > 1 else None

        self.training.has_hooks = True
        register = torch.Tensor.register_post_accumulate_grad_hook
        return as_plain_tensors(register, (self, if_reached), {})

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Parameter for embank table {self.table!r}, requires_grad={self.requires_grad}"

    def __copy__(self) -> TableHandle:
        other = TableHandle.of(self.source, self.table, self.empty, self.requires_grad)
        other.blank, other.rows_view = self.blank, self.rows_view
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> TableHandle:
        other = memo[id(self)] = self.__copy__()
        other.rows_view = copy.deepcopy(self.rows_view, memo)
        return other

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        self.rows_view.check_picklable()
        arguments = self.source, self.table, self.empty, self.requires_grad
        return TableHandle.of, arguments, {"blank": self.blank}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


hide_from_compiler(TableHandle, WeightView, RowGradient)


def dense_parameters(model: torch.nn.Module) -> Iterator[torch.nn.Parameter]:
    """`model.parameters()` without the tables' handles."""
    return (each for each in model.parameters() if not isinstance(each, TableHandle))


def _gradients_of(outputs: Any, inputs: Any, **options: Any) -> tuple[Any, ...]:
    """`torch.autograd.grad`, which must leave `.grad` as it is."""
    handles = instances(inputs, TableHandle)
    if handles and options.get("create_graph"):
        cause = "its gradient cannot be differentiated again. Leave it out with dense_parameters"
        raise table_error(handles[0].table, cause)
    if handles and options.get("is_grads_batched"):
        raise table_error(handles[0].table, "its gradients cannot be batched. Take them one by one")
    kept = [handle.gradient for handle in handles]
    try:
        for handle in handles:
            handle.gradient = None
        results = undispatched(torch.autograd.grad)(outputs, inputs, **options)
        if options.get("materialize_grads"):
            for handle in handles:
                handle.ensure_gradient()
        return tuple(
            each.gradient and RowGradient.of(each, each.gradient)
            if isinstance(each, TableHandle)
            else result
            for each, result in zip(inputs, results, strict=True)
        )
    finally:
        for handle, gradient in zip(handles, kept, strict=True):
            handle.gradient = gradient


def _run_hook(handle: TableHandle, hook: Callable[[torch.Tensor], torch.Tensor | None]) -> None:
    backward, total = torch._C._current_graph_task_id(), handle.gradient
    if total is None:
        return  # The pass has read only other tables of its collection.
    fresh = Gradient(total.no_rows, [each for each in total.entries if each.backward == backward])
    if not fresh.entries:
        return
    fresh.counts_ids = total.counts_ids
    total.entries = [each for each in total.entries if each.backward != backward]
    if (result := hook(RowGradient.of(handle, fresh))) is not None:
        assign_gradient(handle, fresh, result)
    total.entries += [dataclasses.replace(each, backward=backward) for each in fresh.own_entries()]
