"""Lets a handle, and views of it, be used as the matrix of the table's rows.

Each call pulls the rows that it can reach, runs on those, and assigns the ones that it changed.
"""

from __future__ import annotations

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from embank.torch._inputs import table_error
from embank.torch._lookups import RowLookup
from embank.torch._parameter.base import HandleBase, Rows, is_same, layout
from embank.torch._parameter.dispatch import (
    MAX_MATRIX_NUMBERS,
    SHAPE_CALLS,
    as_plain_tensors,
    call_name,
    callers,
    instances,
    never_compiled,
    replaced,
)
from embank.torch._parameter.row_gradient import RowGradient
from embank.torch._parameter.watch import watch
from embank.torch._parameter.whole_rows import DENSE_ONLY, assign_rows, read_rows, use_as_matrix
from embank.torch._ranks.group import refuse_sharding
from embank.torch._state.callers import check_not_resizing
from embank.torch._tracing import refuse_tracing

_RESHAPE_IN_PLACE = frozenset(
    "as_strided_ resize_ resize_as_ squeeze_ swapaxes_ t_ transpose_ unsqueeze_".split()  # noqa: SIM905
)
# What torch.tensor, torch.Tensor and Variable do with a tensor.
_CONSTRUCTOR_VIEWS = (torch.ops.aten.alias.default, torch.ops.aten.detach.default)
_CONSTRUCTOR_COPIES = (torch.ops.aten._to_copy.default, torch.ops.aten.clone.default)


class MatrixRows(Rows):
    """Also answers torch's constructors, which skip `__torch_function__`."""

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_constructor = func in _CONSTRUCTOR_VIEWS or func in _CONSTRUCTOR_COPIES
        # A call that has been through `__torch_function__` is meant for the empty tensor.
        is_direct = is_constructor and torch._C._is_torch_function_enabled()
        if is_direct and (own := args[0]).handle.vocabulary_size is not None:
            if func in _CONSTRUCTOR_VIEWS:
                return WeightView.of(own.handle, own.span)
            return func(_pull(own, trains=False).tensor, *args[1:], **kwargs)
        with torch._C._DisableTorchDispatch():
            return as_plain_tensors(func, args, kwargs)


class WeightView(MatrixRows):
    """What `.data`, `.detach()` or a slice gives. As in torch, it follows the weight both ways."""

    @staticmethod
    def of(handle: HandleBase, span: torch.Tensor) -> WeightView:
        view: WeightView = torch.Tensor._make_subclass(WeightView, handle.empty)
        view.handle, view.span = handle, span
        handle.views[id(view)] = view
        return view

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (name := call_name(func)) is not None:
            return call_on_matrices(func, name, types, args, kwargs)
        result = as_plain_tensors(func, args, kwargs)
        if type(args[0]) is WeightView and as_plain_tensors(_wants_gradient, args[:1], {}):
            as_plain_tensors(torch.Tensor.requires_grad_, (args[0], False), {})
            cause = "a view of its weight cannot be trained. Use the weight itself, or a clone()"
            raise table_error(args[0].handle.table, f"{cause}, or embank.torch.to_torch(model)")
        return result

    def dim(self) -> int:
        return self.span.dim()

    ndimension = dim

    def is_contiguous(self, *args: Any, **kwargs: Any) -> bool:
        return self.span.is_contiguous(*args, **kwargs)

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return self.span.dim()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()


class _TrainedView(torch.Tensor):
    """A view of pulled rows that has a gradient. Edits of its `.data` must reach the table."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    untrained: WeightView

    @property
    def data(self) -> torch.Tensor:  # type: ignore[override]
        return self.untrained

    def detach(self) -> torch.Tensor:
        # Hooks that pack saved tensors run without gradients, and autograd needs real numbers back.
        return self.untrained if torch.is_grad_enabled() else super().detach()

    def __getitem__(self, key: Any) -> torch.Tensor:
        part = super().__getitem__(key)
        return _trained_view(part, self.untrained[key]) if _is_slice(key) else part


@dataclass(slots=True, eq=False)
class _Pulled:
    """The rows from `first` on that hold a stand-in's numbers, and `tensor`, which shows those."""

    stand_in: Rows
    first: int
    rows: torch.Tensor
    tensor: torch.Tensor
    edits: int


def call_on_matrices(func: Any, name: str, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    stand_ins = instances((args, kwargs), Rows)
    refuse_sharding(stand_ins[0].handle.table)
    own = args[0] if args and isinstance(args[0], Rows) else None
    if name in ("to", "type_as") and own is None:
        return as_plain_tensors(func, args, kwargs)
    if name in ("copy_", "data=") and is_same(own, args[1]):
        return own
    if name in ("view_as", "reshape_as") and own is None and not args[0].numel():
        _refuse_no_numbers(stand_ins[0].handle)
    if unbounded := [each for each in stand_ins if each.handle.vocabulary_size is None]:
        return _call_without_matrix(unbounded[0], func, name, types, args, kwargs)
    _refuse_raw_uses(name, stand_ins)
    if own is not None:
        if name == "size":
            check_not_resizing(own.handle.table, len(own.span))
        if name in SHAPE_CALLS:
            return func(own.span, *args[1:], **kwargs)
        if name in ("data", "detach"):
            return WeightView.of(own.handle, own.span)
        if name == "data=":
            return _replace_data(own, args[1])
        if name in _RESHAPE_IN_PLACE:
            raise table_error(own.handle.table, f"{name} cannot change its weight. Use a clone()")
        # Rows are often read or set one at a time, which must not pull all of them each time.
        if name in ("__getitem__", "__setitem__") and _is_slice(args[1]):
            part = WeightView.of(own.handle, own.span[args[1]])
            if name == "__setitem__":
                return part.copy_(torch.as_tensor(args[2]).detach())
            return _trained_view(_pull(part, trains=True).tensor, part) if _trains(own) else part
    pulled = {id(each): _pull(each, _trains(each)) for each in stand_ins}
    args, kwargs = replaced((args, kwargs), Rows, lambda each: pulled[id(each)].tensor)
    result = func(*args, **kwargs)
    for each in pulled.values():
        if each.rows._version != each.edits:
            assign_rows(each.stand_in.handle, each.rows.detach(), each.first)
    if isinstance(result, np.ndarray):
        result.flags.writeable = False  # An edit would not reach the table.
    return replaced(result, torch.Tensor, lambda each: _as_view(each, list(pulled.values())))


def _replace_data(own: Rows, value: torch.Tensor) -> None:
    """As in torch, earlier views keep the old numbers. Programs use them to swap weights back."""
    handle = own.handle
    if own is not handle:
        raise table_error(handle.table, "a view of its weight cannot be replaced. Use copy_")
    if value.shape != own.shape:
        raise table_error(handle.table, f"its weight has the shape {tuple(own.shape)}")
    new, views = value.detach().clone(), list(handle.views.values())
    old = _pull(handle, trains=False).rows if views else new
    assign_rows(handle, new)
    for view in views:
        del handle.views[id(view)]
        torch._C._swap_tensor_impl(view, old.as_strided(*layout(view.span)))
        view.__class__ = torch.Tensor  # type: ignore[assignment]
        vars(view).clear()
    handle.move(lambda empty: empty.to(new))


def _refuse_raw_uses(name: str, stand_ins: list[Rows]) -> None:
    """Names the cause where torch would stumble over the empty tensor that a handle really is."""
    # Forward-mode gradients are off in the forward method of an autograd function.
    in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    for frame in callers() if name == "detach" or in_function else ():
        code = frame.f_code
        if code is torch.nn.Parameter.__new__.__code__ and stand_ins[0] is stand_ins[0].handle:
            advice = "Tie a module to it with module.weight = layer.weight, or use a clone()"
            raise table_error(stand_ins[0].handle.table, f"its weight is a parameter. {advice}")
        if in_function and code.co_name == "forward":
            given = inspect.getargvalues(frame)
            args = [given.locals.get(each) for each in (*given.args, given.varargs or "")]
            trained = [each for each in instances(args, Rows) if each.requires_grad]
            if trained and isinstance(args[0], torch.autograd.function.FunctionCtx):
                cause = "a custom autograd function cannot train its weight directly"
                raise table_error(trained[0].handle.table, f"{cause}. Pass it weight.clone()")


def _refuse_no_numbers(handle: HandleBase) -> None:
    if handle.vocabulary_size is not None or _is_trained_by_stock(handle):
        cause = "its parameter's numel() is 0, as the rows are in the store. Use shape.numel()"
        raise table_error(handle.table, f"{cause}. {DENSE_ONLY}")


def _is_trained_by_stock(handle: HandleBase) -> bool:
    return bool(handle.training.holders) and not handle.training.is_owned()


def _call_without_matrix(
    stand_in: Rows, func: Any, name: str, types: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    """A table with no vocabulary is an empty tensor to whatever does not mean to train it.

    A loop that initialises a model passes over it. Edits between steps are part of the training.
    """
    handle = stand_in.handle
    is_training = handle.training.was_stepped and _is_trained_by_stock(handle)
    if name in ("data", "detach") and is_training:
        return WeightView.of(handle, stand_in.span)
    if name in ("tolist", "numpy", "__array__"):  # torch refuses these on a stand-in.
        return func(handle.empty, *args[1:], **kwargs)
    if name == "data=":
        is_cast = (args[1].dtype, args[1].device) != (handle.dtype, handle.device)
        if not args[1].numel() and (is_cast or not is_training):
            return handle.move(lambda empty: empty.to(args[1]))
    elif RowGradient not in types:
        edits = stand_in._version
        result = as_plain_tensors(func, args, kwargs)
        derived = (each for each in instances(result, torch.Tensor) if each is not handle)
        trains = not handle.training.is_owned() and any(each.requires_grad for each in derived)
        if not trains and not (is_training and stand_in._version != edits):
            return result
    raise table_error(
        handle.table,
        "it has no vocabulary_size, and so no matrix to compute with. A torch optimizer trains its "
        f"rows, and its weight_decay regularises them. {DENSE_ONLY}",
    )


def _wants_gradient(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad


def _trains(stand_in: Rows) -> bool:
    return stand_in is stand_in.handle and torch.is_grad_enabled() and stand_in.requires_grad


def _is_slice(key: Any) -> bool:
    parts = key if isinstance(key, tuple) else (key,)
    return all(type(each) in (int, slice) or isinstance(each, np.integer) for each in parts)


def _pull(stand_in: Rows, trains: bool) -> _Pulled:
    handle, span = stand_in.handle, stand_in.span
    refuse_tracing(handle.table)
    dim, offset = handle.empty.shape[1], int(span.storage_offset())
    last = offset + sum((n - 1) * step for n, step in zip(span.shape, span.stride(), strict=True))
    first, stop = offset // dim, last // dim + 1 if span.numel() else offset // dim
    if (stop - first) * dim > MAX_MATRIX_NUMBERS:
        raise table_error(
            handle.table,
            f"its weight has more than {MAX_MATRIX_NUMBERS:,} numbers, too many to use as one "
            f"tensor. Call the layer, take a slice, or use its table. {DENSE_ONLY}",
        )
    # Tensors of inference mode do not count their edits.
    with torch.inference_mode(False), torch.set_grad_enabled(trains):
        ids = torch.arange(
            first, stop, device=handle.empty.device if handle.empty.is_cuda else "cpu"
        )
        rows, version = read_rows(handle, ids)
        rows = rows.to(handle.empty)
        if trains:
            use_as_matrix(handle)
            source = handle, RowLookup(ids, handle.blank), None
            (rows,) = watch([rows], [source], [handle], version)
        is_all = span.shape == rows.shape and span.is_contiguous()
        shown = rows if is_all else rows.as_strided(span.shape, span.stride(), offset - first * dim)
    return _Pulled(stand_in, first, rows, shown, rows._version)


def _as_view(result: torch.Tensor, pulled: list[_Pulled]) -> torch.Tensor:
    """A result that shares memory with pulled rows must follow the table, and so becomes a view."""
    if type(result) is not torch.Tensor:
        return result
    for each in pulled:
        if result is each.tensor:
            return each.stand_in
        if result._base is each.rows and result.dtype is each.rows.dtype:
            offset = result.storage_offset() + each.first * each.rows.shape[1]
            handle = each.stand_in.handle
            span = handle.span.as_strided(result.shape, result.stride(), offset)
            view = WeightView.of(handle, span)
            return view if result.grad_fn is None else _trained_view(result, view)
    return result


def _trained_view(rows: torch.Tensor, untrained: torch.Tensor) -> torch.Tensor:
    if not isinstance(untrained, WeightView) or not rows.requires_grad:
        return rows
    view = rows.as_subclass(_TrainedView)
    view.untrained, handle = untrained, untrained.handle
    view.register_hook(functools.partial(_refuse_if_stale, handle, handle.training.steps))  # type: ignore[no-untyped-call]
    return view


def _refuse_if_stale(handle: HandleBase, steps: int, _: torch.Tensor) -> None:
    if handle.training.steps != steps:
        cause = "a view of its weight, such as weight.T, keeps the rows from before the last step"
        raise table_error(handle.table, f"{cause}. Take the view in each forward pass")
