"""Lets a handle, and views of it, be used as the matrix of the table's rows.

Each call pulls the rows that it can reach, runs on those, and assigns the ones that it changed.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

import embank
from embank.torch._dispatch import (
    MAX_MATRIX_NUMBERS,
    SHAPE_CALLS,
    as_plain_tensors,
    call_name,
    instances,
    never_compiled,
    replaced,
)
from embank.torch._inputs import table_error
from embank.torch._lookups import RowLookup
from embank.torch._ranks import is_embedded, world_size
from embank.torch._row_gradient import RowGradient
from embank.torch._watch import watch

if TYPE_CHECKING:
    from embank.torch._handle import TableHandle

_PART_NUMBERS = 1 << 20
_DENSE_ONLY = "A loop over the parameters can leave tables out with embank.torch.dense_parameters"


class Rows(torch.Tensor):
    """Stands for the numbers of `handle`'s table that the meta tensor `span` lays out."""

    stands_for_table = True
    handle: TableHandle
    span: torch.Tensor


class WeightView(Rows):
    """What `.data`, `.detach()` or a slice gives. As in torch, it follows the weight both ways."""

    @staticmethod
    def of(handle: TableHandle, span: torch.Tensor) -> WeightView:
        view: WeightView = torch.Tensor._make_subclass(WeightView, handle.empty)
        view.handle, view.span = handle, span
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
            raise table_error(args[0].handle.table, cause)
        return result

    def dim(self) -> int:
        return self.span.dim()

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return self.span.dim()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()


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
    own = args[0] if args and isinstance(args[0], Rows) else None
    if name in ("to", "type_as") and own is None:
        return as_plain_tensors(func, args, kwargs)
    if unbounded := [each for each in stand_ins if each.handle.vocabulary_size is None]:
        return _call_without_matrix(unbounded[0].handle, func, types, args, kwargs)
    if own is not None:
        if name in SHAPE_CALLS:
            return func(own.span, *args[1:], **kwargs)
        if name in ("data", "detach"):
            return WeightView.of(own.handle, own.span)
        if name == "copy_" and args[1] is own:
            return own
        if name == "data=":
            if args[1].shape != own.shape:
                raise table_error(own.handle.table, f"its weight has the shape {tuple(own.shape)}")
            return WeightView.of(own.handle, own.span).copy_(args[1].detach())
        # Rows are often read or set one at a time, which must not pull all of them each time.
        if name in ("__getitem__", "__setitem__") and _is_slice(args[1]):
            part = WeightView.of(own.handle, own.span[args[1]])
            if name == "__setitem__":
                return part.copy_(torch.as_tensor(args[2]).detach())
            return _pull(part, trains=True).tensor if _trains(own) else part
    pulled = {id(each): _pull(each, _trains(each)) for each in stand_ins}
    args, kwargs = replaced((args, kwargs), Rows, lambda each: pulled[id(each)].tensor)
    result = func(*args, **kwargs)
    for each in pulled.values():
        if each.rows._version != each.edits:
            assign_rows(each.stand_in.handle, each.rows.detach(), each.first)
    if isinstance(result, np.ndarray):
        result.flags.writeable = False  # An edit would not reach the table.
    return replaced(result, torch.Tensor, lambda each: _as_view(each, list(pulled.values())))


def assign_rows(handle: TableHandle, rows: torch.Tensor, first: int = 0) -> None:
    """Sets the table's rows from `first` on, where they differ. As in torch, the slots stay."""
    count, changed = max(_PART_NUMBERS // rows.shape[1], 1), []
    for start in range(0, len(rows), count):
        part = rows[start : start + count].cpu()
        ids = torch.arange(first + start, first + start + len(part), device="cpu")
        if not part.isfinite().all():
            raise table_error(handle.table, "its weight cannot take a NaN or an infinity")
        changed.append(ids[(part != _read(handle, ids)[0].to(part.dtype)).any(1)])
    if any(map(len, changed)):
        table = _table_to_overwrite(handle)
        for ids in filter(len, changed):
            slots = table.retrieve(ids).slots
            table.assign(ids, rows[(ids - first).to(rows.device)].float().cpu(), slots)


def _table_to_overwrite(handle: TableHandle) -> embank.Table:
    store, name = handle.source, handle.table
    if isinstance(store, embank.Checkpoint):
        raise table_error(name, "its weight is in a checkpoint, and cannot be changed")
    table = store.table(name)
    advice = f"Set the weight before convert, or set rows with table.assign. {_DENSE_ONLY}"
    if world_size() > 1 and not is_embedded(store):
        raise table_error(name, f"all ranks share its weight, so each would change it. {advice}")
    if table.steps and not handle.training.steppers and not is_trained_by_job(store, name):
        raise table_error(name, f"this would overwrite rows that another run has trained. {advice}")
    return table


def is_trained_by_job(store: embank.Store, table: str) -> bool:
    """Whether this client has pushed to the table, or has resumed from a save that had."""
    if store._handle.job.loaded.get(table):
        return True
    used = store._handle.client().usage().tables
    return any(each.name == table and each.was_pushed_to for each in used)


def _call_without_matrix(
    handle: TableHandle, func: Any, types: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    """A table with no vocabulary is an empty tensor to whatever does not mean to train it."""
    if RowGradient not in types:
        result = as_plain_tensors(func, args, kwargs)
        derived = (each for each in instances(result, torch.Tensor) if each is not handle)
        if handle.training.is_owned() or not any(each.requires_grad for each in derived):
            return result
    raise table_error(
        handle.table,
        "it has no vocabulary_size, and so no matrix to compute with. A torch optimizer trains its "
        f"rows, and its weight_decay regularises them. {_DENSE_ONLY}",
    )


def _wants_gradient(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad


def _trains(stand_in: Rows) -> bool:
    return stand_in is stand_in.handle and torch.is_grad_enabled() and stand_in.requires_grad


def _is_slice(key: Any) -> bool:
    parts = key if isinstance(key, tuple) else (key,)
    return all(type(each) in (int, slice) or isinstance(each, np.integer) for each in parts)


def _read(handle: TableHandle, ids: torch.Tensor) -> tuple[torch.Tensor, int]:
    pulled = handle.source.pull({handle.table: ids if ids.is_cuda else ids.numpy()})
    rows = torch.as_tensor(pulled[handle.table], device=ids.device)
    if handle.blank is not None:
        rows.masked_fill_((ids == handle.blank).unsqueeze(1), 0)
    return rows, pulled.version


def _pull(stand_in: Rows, trains: bool) -> _Pulled:
    handle, span = stand_in.handle, stand_in.span
    dim, offset = handle.empty.shape[1], int(span.storage_offset())
    last = offset + sum((n - 1) * step for n, step in zip(span.shape, span.stride(), strict=True))
    first, stop = offset // dim, last // dim + 1 if span.numel() else offset // dim
    if (stop - first) * dim > MAX_MATRIX_NUMBERS:
        raise table_error(
            handle.table,
            f"its weight has more than {MAX_MATRIX_NUMBERS:,} numbers, too many to use as one "
            f"tensor. Call the layer, take a slice, or use its table. {_DENSE_ONLY}",
        )
    # Tensors of inference mode do not count their edits.
    with torch.inference_mode(False), torch.set_grad_enabled(trains):
        ids = torch.arange(
            first, stop, device=handle.empty.device if handle.empty.is_cuda else "cpu"
        )
        rows, version = _read(handle, ids)
        rows = rows.to(handle.empty)
        if trains:
            (rows,) = watch([rows], [(handle, RowLookup(ids))], [handle], version)
        is_all = span.shape == rows.shape and span.is_contiguous()
        shown = rows if is_all else rows.as_strided(span.shape, span.stride(), offset - first * dim)
    return _Pulled(stand_in, first, rows, shown, rows._version)


def _as_view(result: torch.Tensor, pulled: list[_Pulled]) -> torch.Tensor:
    """A result that shares memory with pulled rows must follow the table, and so becomes a view."""
    if type(result) is not torch.Tensor or result.grad_fn is not None:
        return result
    for each in pulled:
        if result is each.tensor:
            return each.stand_in
        if result._base is each.rows and result.dtype is each.rows.dtype:
            offset = result.storage_offset() + each.first * each.rows.shape[1]
            handle = each.stand_in.handle
            return WeightView.of(
                handle, handle.span.as_strided(result.shape, result.stride(), offset)
            )
    return result
