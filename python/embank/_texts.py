"""Ids for texts. Each kind of container is hashed where it lies, without a copy of its texts."""

import contextlib
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embank import _native
from embank._arrays import Ids, has_masked
from embank.errors import InvalidArgumentError


def hash_ids(strings: str | bytes | Iterable[Any]) -> Ids:
    """Stable int64 ids for texts, in the same shape: XXH3-64 of their UTF-8 bytes.

    It takes str and bytes: alone, in lists, or in arrays of numpy, pandas or Arrow.
    """
    if isinstance(strings, str | bytes):
        return _native.hash_list([strings]).reshape(())
    if isinstance(strings, np.ndarray):
        return _of_numpy(strings)
    if type(strings) is not list:
        if (ids := _of_column(strings)) is not None:
            return ids
        if hasattr(strings, "__array__") or not isinstance(strings, Iterable):
            return _of_numpy(np.asarray(strings, object))
        strings = list(strings)
    if strings and isinstance(strings[0], str | bytes):
        return _native.hash_list(strings)
    return _of_numpy(np.array(strings, object))


def _of_numpy(texts: NDArray[Any]) -> Ids:
    if has_masked(texts):
        raise InvalidArgumentError("hash_ids takes str or bytes, and some elements are masked")
    kind = texts.dtype.kind
    if not (texts.flags.c_contiguous and texts.flags.aligned and texts.dtype.isnative):
        texts = texts.astype(texts.dtype.newbyteorder("=") if kind == "U" else texts.dtype, "C")
    ids = None
    if kind == "S":
        ids = _native.hash_padded_bytes(texts)
    elif kind == "U":
        ids = _native.hash_padded_str(texts)
    elif kind == "T":
        ids = _native.hash_packed(texts)
    if ids is None:
        ids = _native.hash_objects(np.asarray(texts, object, "C"))
    return ids.reshape(texts.shape)


def _of_column(column: Any) -> Ids | None:
    """None if it has no quicker way than that of an array of objects."""
    # pandas offers all its objects to Arrow, but converts those that are not Arrow's already.
    if (pandas := sys.modules.get("pandas")) is not None:
        if isinstance(column, pandas.DataFrame | pandas.MultiIndex):
            return None
        if isinstance(column, pandas.Series | pandas.Index):
            column = column.array
        if isinstance(column, pandas.Categorical):
            return _of_categories(column.categories, column.codes)
        if str(getattr(getattr(column, "dtype", None), "storage", "")).startswith("pyarrow"):
            column = column.__arrow_array__()
    if hasattr(column, "__arrow_c_array__"):
        return _native.hash_arrow_array(*column.__arrow_c_array__())
    if hasattr(column, "__arrow_c_stream__"):
        return _native.hash_arrow_stream(column.__arrow_c_stream__())
    return None


def _of_categories(categories: Any, codes: NDArray[Any]) -> Ids | None:
    if len(codes) and codes.min() >= 0:
        # A category that is no text is an error only if it is used.
        with contextlib.suppress(InvalidArgumentError):
            if len(categories) > len(codes):
                return hash_ids(categories.take(codes))
            return hash_ids(categories).take(codes)
    return None
