"""The tensor that a handle's `.grad` gives. It behaves like the gradient of the whole matrix.

Norms, scaling and clamping give the same result without the rows of zeros, so they run on the sums
by id. Any other call gets the whole matrix, if the table is small enough for that.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.utils import _foreach_utils

from embank.torch._inputs import table_error
from embank.torch._parameter.base import HandleBase
from embank.torch._parameter.dispatch import (
    MAX_MATRIX_NUMBERS,
    SHAPE_CALLS,
    as_plain_tensors,
    call_name,
    instances,
    is_housekeeping,
    never_compiled,
    replaced,
)
from embank.torch._parameter.gradient import Gradient, Sums
from embank.torch._ranks.exchange import before_unscaling, share_overflow, summed_for_all_ranks

# Names are compared without their underscores and their prefix "foreach".
_KEEP_ZEROS = frozenset(
    """abs bfloat16 clamp clamp_max clamp_min clip clone contiguous cpu cuda div divide double float
    half idiv imul isinf isnan itruediv mul multiply nan_to_num neg pow rmul sign sqrt square to
    true_divide truediv zeros_like""".split()  # noqa: SIM905
)
_COMBINE = frozenset(("add", "copy", "iadd", "isub", "sub"))  # They keep zeros among gradients.
_IGNORE_ZEROS = frozenset(("any", "count_nonzero", "linalg_vector_norm", "norm", "sum"))
# For a table that is too large, these serve to log a gradient or to check it.
_SUMMARIES = frozenset(("all", "amax", "amin", "flatten", "isfinite", "max", "min", "repr"))
_SPARSE_ONLY = frozenset(("coalesce", "indices", "is_coalesced", "nnz", "values"))
# torch clips with these. None of them makes a new gradient.
_CLIPPING = frozenset(
    ("_foreach_norm", "_foreach_mul_", "_foreach_clamp_min_", "_foreach_clamp_max_")
)


class RowGradient(torch.Tensor):
    stands_for_table = True
    handle: HandleBase
    gradient: Gradient
    is_detached = False

    @staticmethod
    def of(handle: HandleBase, gradient: Gradient) -> RowGradient:
        shown: RowGradient = torch.Tensor._make_subclass(RowGradient, gradient.no_rows)
        shown.handle, shown.gradient = handle, gradient
        return shown

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = call_name(func)
        if name is None or is_housekeeping():
            return as_plain_tensors(func, args, kwargs)
        if any(hasattr(each, "span") for each in types):
            return NotImplemented  # A weight is replaced by its rows first.
        if name in ("data", "detach"):
            detached = RowGradient.of(args[0].handle, args[0].gradient)
            detached.is_detached = True
            return detached
        if name == "data=":
            return assign_gradient(args[0].handle, args[0].gradient, args[1])
        if func is torch._amp_foreach_non_finite_check_and_unscale_:
            return _unscale(func, *args, **kwargs)
        if name in _CLIPPING and _can_take_sums_together(name, args, kwargs):
            return func([_summed_rows(each) for each in args[0]], *args[1:], **kwargs)
        if name.startswith("_foreach_") and len(args[0]) > 1:
            return _one_by_one(func, args, kwargs)
        return _call(func, _bare(name), args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain: Any = self.clone(memory_format=torch.contiguous_format).view(self.shape)
        return plain.__reduce_ex__(2)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.clone()

    def sums(self) -> Sums:
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):  # They are kept, and may be edited later.
                return self.sums()
        if self.handle.gradient is self.gradient:
            return summed_for_all_ranks(self.handle)
        return self.gradient.summed()


# Or else one table would make torch clip all gradients one by one, the dense ones too.
getattr(_foreach_utils, "_foreach_supported_types", []).append(RowGradient)


def assign_gradient(handle: HandleBase, gradient: Gradient, value: torch.Tensor) -> None:
    """`value` was computed from a table's gradient, or is one for the whole matrix."""
    if isinstance(value, RowGradient) and value.gradient.no_rows.shape == gradient.no_rows.shape:
        if value.gradient is not gradient:
            sums = value.sums()
            gradient.replace(sums.with_rows(sums.rows.clone()))
            gradient.is_real = gradient.is_real or value.gradient.is_real
        return
    if not value.numel():
        gradient.zero()
        return
    old, size = gradient.summed(), handle.vocabulary_size
    rows = value.detach().to_dense().to(old.rows, copy=True)
    if size is not None and rows.shape == (size, old.rows.shape[1]):
        old = old.widened(torch.arange(size))
    elif size is not None or rows.shape != old.rows.shape:
        raise table_error(handle.table, f"a gradient of shape {tuple(rows.shape)} does not fit it")
    gradient.replace(old.with_rows(rows))
    gradient.is_real = True


def _bare(name: str) -> str:
    return name.removeprefix("_foreach").strip("_")


def _can_take_sums_together(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a `torch._foreach_` call does the same to each tensor, and that is exact on sums."""
    if torch.is_grad_enabled() or any(isinstance(x, list | tuple | RowGradient) for x in args[1:]):
        return False
    first = next((each for each in args[0] if type(each) is RowGradient), None)
    return first is not None and _is_exact_on_sums(_bare(name), (first, *args[1:]), kwargs)


def _summed_rows(tensor: torch.Tensor) -> torch.Tensor:
    return _at_least_a_row(tensor.sums().rows) if type(tensor) is RowGradient else tensor


def _at_least_a_row(rows: torch.Tensor) -> torch.Tensor:
    """The largest of no numbers is an error, but that of a matrix of zeros is not."""
    return rows if rows.shape[0] else rows.new_zeros(1, rows.shape[1])


def _call(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    shown = instances((args, kwargs), RowGradient)
    handle, size = shown[0].handle, shown[0].handle.vocabulary_size
    if name == "zero":
        shown[0].gradient.zero()
        return args[0]
    if name in _SPARSE_ONLY:
        cause = f"its gradient acts as a dense tensor, which has no {name}"
        raise table_error(handle.table, f"{cause}. Use it as it is, or call to_sparse(1) first")
    if size is not None and (name in SHAPE_CALLS or name == "len"):
        return func(handle.span, *args[1:], **kwargs)
    if torch.is_grad_enabled() and any(g.gradient.has_graph and not g.is_detached for g in shown):
        cause = "its gradient cannot be differentiated again, as create_graph=True asks"
        raise table_error(
            handle.table, f"{cause}. Detach it, or leave it out with dense_parameters"
        )
    if _is_exact_on_sums(name, args, kwargs):
        return _on_sums(func, args, kwargs, shown, keeps_ids=name not in _IGNORE_ZEROS)
    if all(each.handle.is_small_matrix() for each in shown):
        args, kwargs = replaced((args, kwargs), RowGradient, _whole)
        return func(*args, **kwargs)
    if name in ("view", "reshape") and args[1:] in ((-1,), ((-1,),)):
        name = "flatten"
    plain = [each for each in instances(args, torch.Tensor) if type(each) is not RowGradient]
    by_position = "index" in name or name in ("getitem", "setitem")
    if name in _SUMMARIES or (size is None and not by_position and all(map(torch.numel, plain))):
        return _on_sums(func, args, kwargs, shown, keeps_ids=False)
    raise table_error(
        handle.table,
        f"{name} would need the gradient of the whole matrix, which takes a vocabulary_size and at "
        f"most {MAX_MATRIX_NUMBERS:,} numbers. Norms, scaling and clipping work at any size, and a "
        "torch optimizer applies it. embank.torch.dense_parameters(model) leaves the tables out",
    )


def _is_exact_on_sums(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    first, others = args[0], [*args[1:], *kwargs.values()]
    if not instances(first, RowGradient):
        first, others = others[:1], [first, *others[1:]]
        if name != "mul" or not instances(first, RowGradient):
            return False
    if name in _COMBINE:
        return len(args) > 1 and bool(instances(args[1], RowGradient))
    tensors = instances(others, torch.Tensor)
    if any(each.numel() != 1 for each in tensors if type(each) is not RowGradient):
        return False
    if name in _IGNORE_ZEROS:
        order = args[1] if len(args) > 1 else kwargs.get("p", kwargs.get("ord"))
        is_total = kwargs.get("dim") is None and len(args) < 3 and not kwargs.get("keepdim")
        return is_total and (order in (None, "fro") or ("norm" in name and order > 0))
    if name.startswith(("clamp", "clip")) or name == "pow":
        given = [*args[1:], *(kwargs.get(key) for key in ("min", "max")[len(args) - 1 :])]
        bounds = [None if each is None else float(each) for each in given[:2]] + [None]
        if name == "pow":
            return (bounds[0] or 0) > 0
        low, high = (None, kwargs.get("max", bounds[0])) if name == "clamp_max" else bounds[:2]
        return (low or 0) <= 0 <= (high or 0)
    return name in _KEEP_ZEROS and ("div" not in name or RowGradient not in map(type, tensors))


def _on_sums(
    func: Any, args: Any, kwargs: dict[str, Any], shown: list[RowGradient], keeps_ids: bool
) -> Any:
    first = shown[0]
    sums = {each.gradient: each.sums() for each in shown}
    if len(sums) > 1:
        ids = torch.cat([each.ids.cpu() for each in sums.values()]).unique()  # type: ignore[no-untyped-call]
        sums = {gradient: each.widened(ids) for gradient, each in sums.items()}
        first.gradient.replace(sums[first.gradient])  # It may be edited in place.

    def rows_of(each: RowGradient) -> torch.Tensor:
        rows = sums[each.gradient].rows
        return rows if keeps_ids else _at_least_a_row(rows)

    def shown_as_gradient(rows: torch.Tensor) -> torch.Tensor:
        own = sums[first.gradient]
        if rows is own.rows:
            return first
        if not keeps_ids:
            return rows
        derived = Gradient(rows[:0], sums=own.with_rows(rows), version=first.gradient.version)
        return RowGradient.of(first.handle, derived)

    args, kwargs = replaced((args, kwargs), RowGradient, rows_of)
    return replaced(func(*args, **kwargs), torch.Tensor, shown_as_gradient)


def _whole(shown: RowGradient) -> torch.Tensor:
    with torch.inference_mode(False):
        sums = shown.sums().widened(torch.arange(len(shown.handle.span)))
    shown.gradient.replace(sums)  # So that edits, through views too, are pushed.
    return sums.rows


def _one_by_one(func: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """A `torch._foreach_` call, whose lists may hold the gradients of different tables."""
    results: list[torch.Tensor] = []
    for index in range(len(args[0])):
        own = [[each[index]] if isinstance(each, list | tuple) else each for each in args]
        results += func(*own, **kwargs) or ()
    return results


def _unscale(func: Any, gradients: Any, found_inf: torch.Tensor, inv_scale: torch.Tensor) -> None:
    """`GradScaler`'s check, which needs no sums."""
    shown = instances(gradients, RowGradient)
    before_unscaling([each.handle for each in shown])
    tensors = [each for each in gradients if type(each) is not RowGradient]
    for tensor in [*tensors, *(part for each in shown for part in each.gradient.tensors())]:
        found = found_inf.to(tensor.device)
        func([tensor], found, inv_scale.to(tensor.device))
        if found is not found_inf:
            found_inf.copy_(found)
    share_overflow([each.handle for each in shown], found_inf)
