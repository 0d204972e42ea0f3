"""What the tensors that stand for a table's rows or gradient need in `__torch_function__`."""

import sys
from collections.abc import Callable, Iterator
from types import FrameType, FunctionType
from typing import Any, TypeVar, cast

import torch

T = TypeVar("T")
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

# The most numbers that `layer.weight` and its gradient put into one tensor: 1 GiB of float32.
MAX_MATRIX_NUMBERS = 1 << 28

SHAPE_CALLS = frozenset(("shape", "size", "__len__", "numel", "nelement", "stride"))
_VALUE_PROPERTIES = ("T", "mT", "H", "mH", "real", "data", "data=", "shape")
_VALUE_FREE_CALLS = frozenset(
    """__dir__ __hash__ _has_compatible_shallow_copy_type _is_view _is_zerotensor data_ptr detach_
    dim element_size get_device has_names is_complex is_conj is_contiguous is_floating_point
    is_inference is_neg is_pinned is_shared is_signed ndimension new new_empty new_full new_ones
    new_tensor new_zeros register_post_accumulate_grad_hook requires_grad_ result_type retain_grad
    share_memory_ storage storage_offset untyped_storage""".split()  # noqa: SIM905
)
_FRAMES_TO_CALLER = 10


def never_compiled(function: FunctionT) -> FunctionT:
    """Keeps torch.compile out of a call to the store, which it cannot trace."""
    return cast(FunctionT, torch.compiler.disable(function))  # type: ignore[no-untyped-call]


def call_name(func: Any) -> str | None:
    """A function's or a property's name, with "=" for a setter. None if it needs no values."""
    name: str = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        name = getattr(func.__self__, "__name__", "") + ("=" if name == "__set__" else "")
        return name if name in _VALUE_PROPERTIES else None
    return None if name in _VALUE_FREE_CALLS else name


def as_plain_tensors(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls `func` on the empty tensors that the stand-ins really are."""
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


def undispatched(func: Any) -> Any:
    """One of `torch.autograd`'s functions, without its detour through `__torch_function__`.

    Unlike `as_plain_tensors`, it lets the hooks and recomputations that it runs use the stand-ins.
    """
    names = {**func.__globals__, "has_torch_function": lambda _: False}
    copy = FunctionType(func.__code__, names, None, func.__defaults__, func.__closure__)
    copy.__kwdefaults__ = func.__kwdefaults__
    return copy


def callers() -> Iterator[FrameType]:
    """The nearest frames, from the caller of the function that iterates over this."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_FRAMES_TO_CALLER):
        if frame is None:
            return
        yield frame
        frame = frame.f_back


def hide_from_compiler(*kinds: type) -> None:
    """torch.compile would take a stand-in for the empty tensor that it really is."""
    getattr(torch._dynamo.config, "nontraceable_tensor_subclasses", set[type]()).update(kinds)


def is_housekeeping(can_pull: Callable[[], bool] = bool) -> bool:
    """Whether the caller moves a module or makes an optimizer's state, which needs no rows.

    An optimizer that is not torch's may keep a copy of the weight, and gets one if `can_pull()`.
    """
    for frame in callers():
        code = frame.f_code
        if code is torch.nn.Module._apply.__code__:
            return True
        if code.co_name == "_apply_optimizer_in_backward_to_param":
            return True  # It takes a view only to find the node that accumulates the gradient.
        if code.co_name == "__init__":
            if not isinstance(frame.f_locals.get("self"), torch.optim.Optimizer):
                return False
            return frame.f_globals["__name__"].startswith(("torch.", "torchrec.")) or not can_pull()
    return False


def replaced(value: Any, kind: type[T], replace: Callable[[T], Any]) -> Any:
    """A call's arguments or results, with `replace` applied to each one of this `kind`."""
    if isinstance(value, kind):
        return replace(value)
    if type(value) in (list, tuple):
        return type(value)(replaced(each, kind, replace) for each in value)
    if type(value) is dict:
        return {key: replaced(each, kind, replace) for key, each in value.items()}
    return value


def instances(value: Any, kind: type[T]) -> list[T]:
    found: list[T] = []
    replaced(value, kind, found.append)
    return found
