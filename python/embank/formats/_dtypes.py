"""Element types by name. One that numpy lacks is held as integers with the same bits."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from embank._arrays import Floats

Array: TypeAlias = NDArray[Any]

FLOATS = ("float16", "bfloat16", "float32", "float64")
ROW_DTYPES = ("float32", "float16", "bfloat16")
EXACT = ("float32", "float64")  # These hold any float32.
STRING = "string"  # TensorFlow's strings, held as an array of bytes objects.

_STORAGE_DTYPES = {"bfloat16": "uint16", STRING: "object"}


def storage(dtype: str) -> np.dtype[Any]:
    if dtype.startswith("float8"):
        return np.dtype(np.uint8)
    return np.dtype(_STORAGE_DTYPES.get(dtype, dtype.removeprefix("q")))  # TensorFlow has qint8.


def in_numpy(dtype: str) -> bool:
    return storage(dtype).name == dtype


def is_integer(dtype: str) -> bool:
    return dtype.startswith(("int", "uint"))


def to_float32(values: Array, dtype: str) -> Floats:
    if dtype == "bfloat16":
        widened = values.astype(np.uint32)
        widened <<= 16
        return widened.view(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(values, np.float32, order="C")


def from_float32(values: Floats, dtype: str) -> Array:
    """Rounds to nearest even."""
    if dtype == "bfloat16":
        bits = values.view(np.uint32)
        rounded = (bits.astype(np.uint64) + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16)
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(dtype, copy=False)


def fits(values: Floats, dtype: str) -> bool:
    """Whether `dtype` holds these values exactly."""
    if dtype in EXACT:
        return True
    return np.array_equal(to_float32(from_float32(values, dtype), dtype), values, equal_nan=True)


def with_lost_digits(values: Floats, original: Array) -> Array:
    """Widens to float64, with the `original` value wherever training has not changed it."""
    return np.where(to_float32(original, "float64") == values, original, values)
