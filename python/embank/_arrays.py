"""Turns what users pass into the contiguous arrays and plain values that C++ takes.

An `Owner` names the table or parameter in an error. The message is formatted only on failure.
"""

import numbers
import operator
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from embank import _native
from embank.errors import InvalidArgumentError

if TYPE_CHECKING:
    import torch

Ids: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float32]

# An array, a tensor or a nested list. Checked when it is used.
ArrayLike: TypeAlias = Any

_INT64 = np.dtype(np.int64)
_FLOAT32 = np.dtype(np.float32)
_DLPACK_CUDA_TYPES = (2, 13)  # Device memory and managed memory.


class Owner(NamedTuple):
    name: str
    kind: str = "table"

    def error(self, problem: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{self.kind} {self.name!r}: {problem}")


def as_name(name: object, kind: str = "table") -> str:
    if not isinstance(name, str):
        raise InvalidArgumentError(f"a {kind}'s name must be a str, not {name!r}")
    if not name.isascii():
        try:
            name.encode()
        except UnicodeEncodeError:
            raise InvalidArgumentError(f"{kind} {name!r}: the name is not UTF-8") from None
    return name


def as_names(names: object, what: str, kind: str = "table") -> tuple[str, ...]:
    """One name, or any iterable of them."""
    if isinstance(names, str):
        return (names,)
    if not isinstance(names, Iterable) or isinstance(names, Mapping):
        raise InvalidArgumentError(f"{what} must be a list of names, not {names!r}")
    return tuple(as_name(name, kind) for name in names)


def require_mapping(value: object, what: str) -> None:
    if not isinstance(value, (dict, Mapping)):  # The first test is far quicker.
        raise InvalidArgumentError(f"{what} must be a dict by name, not a {type(value).__name__}")


def as_path(value: object, what: str) -> str:
    path = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(path, str) or not path or "\0" in path:
        raise InvalidArgumentError(f"{what} must be a path, not {value!r}")
    _native.check_not_url(what, path)
    return path


def as_count(value: Any, what: str, limit: int = 2**63) -> int:
    try:
        count = -1 if isinstance(value, bool) else operator.index(value)
    except TypeError:
        count = -1
    if not 0 <= count < limit:
        raise InvalidArgumentError(
            f"{what} must be a whole number from 0 to {limit - 1}, not {value!r}"
        )
    return count


def as_number(value: Any, what: str) -> float:
    if type(value) is float:
        return value
    number = value.item() if getattr(value, "shape", None) == () else value
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise InvalidArgumentError(f"{what} must be a number, not {value!r}")
    try:
        return float(number)
    except OverflowError:
        raise InvalidArgumentError(f"{what} is too large") from None


def on_gpu(value: ArrayLike) -> bool:
    """Whether this is an array in CUDA memory, of PyTorch or of another library."""
    if type(value) is np.ndarray:
        return False
    if (is_cuda := getattr(value, "is_cuda", None)) is not None:
        return is_cuda is True
    try:
        return hasattr(value, "__dlpack__") and value.__dlpack_device__()[0] in _DLPACK_CUDA_TYPES
    except (AttributeError, BufferError, TypeError, ValueError):
        return False  # DLPack cannot describe it, but numpy may read it.


def as_cuda_tensor(value: ArrayLike, owner: Owner, what: str) -> "torch.Tensor":
    """A tensor that shares the memory of an array that is `on_gpu`, detached from autograd."""
    try:
        import torch
    except ImportError as error:
        raise owner.error(f"{what} on a GPU can only be read through PyTorch: {error}") from None
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested:
            raise owner.error(f"{what} cannot be read as an array: the tensor is sparse or nested")
        return value.detach() if value.requires_grad else value
    try:
        return torch.utils.dlpack.from_dlpack(value)
    except (BufferError, TypeError, ValueError, RuntimeError) as error:
        raise owner.error(f"{what} cannot be read through DLPack: {error}") from None


def has_masked(value: ArrayLike) -> bool:
    """The first test spares most programs the import of numpy.ma."""
    return hasattr(value, "recordmask") and bool(np.ma.getmask(value).any())


def _as_array(value: ArrayLike, owner: Owner, what: str) -> NDArray[Any]:
    if not hasattr(value, "detach") and on_gpu(value):
        value = as_cuda_tensor(value, owner, what)
    try:
        if hasattr(value, "detach"):  # A PyTorch tensor. numpy has no bfloat16.
            value = (value.float() if value.is_floating_point() else value).numpy(force=True)
        if isinstance(value, bytearray):
            raise TypeError("raw bytes have no dtype: use numpy.frombuffer")
        if has_masked(value):
            raise ValueError("some elements are masked")
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise owner.error(f"{what} cannot be read as an array: {error}") from None


def _contiguous(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned:
        return array
    with np.errstate(over="ignore"):  # The infinity that this makes is refused by name later.
        return np.array(array, dtype=dtype, order="C")


def _from_python_ints(value: ArrayLike, owner: Owner, what: str) -> Ids:
    """Converts one by one, as numpy makes floats of a list with ints on both sides of 2^63."""
    objects = np.array(value, dtype=object)
    patterns = []
    for item in objects.flat:
        if isinstance(item, bool) or not isinstance(item, numbers.Integral):
            raise owner.error(f"{what} must be integers, not {type(item).__name__} like {item!r}")
        if not -(2**63) <= int(item) < 2**64:
            raise owner.error(f"{what} must fit in 64 bits, and {item} does not")
        patterns.append(int(item) % 2**64)
    return np.array(patterns, dtype=np.uint64).view(np.int64).reshape(objects.shape)


def as_ids(value: ArrayLike, owner: Owner, what: str = "ids") -> Ids:
    """The ids as int64, in the same shape. uint64 keeps its bit pattern."""
    array = value if type(value) is np.ndarray else _as_array(value, owner, what)
    if array.dtype.kind in "iu" or array.size == 0:
        return _contiguous(array, _INT64)
    if array.dtype.kind == "O" or not hasattr(value, "dtype"):
        return _from_python_ints(value, owner, what)
    hint = "; embank.hash_ids makes ids of texts" if array.dtype.kind in "SUT" else ""
    raise owner.error(f"{what} must be integers, not {array.dtype}{hint}")


def as_floats(value: ArrayLike, owner: Owner, what: str) -> Floats:
    array = value if type(value) is np.ndarray else _as_array(value, owner, what)
    if array.dtype != _FLOAT32 and (
        array.dtype.kind == "b" or not np.can_cast(array.dtype, np.float64, "same_kind")
    ):
        raise owner.error(f"{what} must be real numbers, not {array.dtype}")
    return _contiguous(array, _FLOAT32)


def check_rows(shape: tuple[int, ...], rows: tuple[int, ...], owner: Owner, what: str) -> None:
    """Requires `shape` to be `rows` and one more axis, whose length the store checks."""
    fits = len(shape) == len(rows) + 1 and shape[:-1] == rows
    if not fits and not (0 in shape and 0 in rows):
        wanted = ", ".join([*map(str, rows), "dim"])
        raise owner.error(f"the shape of {what} must be ({wanted}), not {tuple(shape)}")


def check_out_rows(shape: tuple[int, ...], rows: tuple[int, ...], owner: Owner) -> None:
    if len(shape) != len(rows) + 1 or shape[:-1] != rows:
        raise owner.error(f"the shape of out must be {tuple(rows)} + (dim,), not {tuple(shape)}")


def as_matrix(value: ArrayLike, rows: tuple[int, ...], owner: Owner, what: str) -> Floats:
    array = as_floats(value, owner, what)
    check_rows(array.shape, rows, owner, what)
    return array


def as_out(value: ArrayLike, rows: tuple[int, ...], owner: Owner) -> Floats:
    """The argument `out` as an array that shares its memory, so that a pull can fill it."""
    on_cpu = hasattr(value, "detach") and value.device.type == "cpu"
    array = value.detach().numpy() if on_cpu and str(value.dtype) == "torch.float32" else value
    if not isinstance(array, np.ndarray) or array.dtype != _FLOAT32 or not array.flags.writeable:
        raise owner.error("out must be a writable float32 array, or a CPU or CUDA tensor")
    check_out_rows(array.shape, rows, owner)
    return array
