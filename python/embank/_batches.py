"""What goes into and comes out of pulls and pushes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from embank._arrays import ArrayLike, Floats, Ids, Owner, as_floats, as_ids, on_gpu

_Value = TypeVar("_Value")

Feature: TypeAlias = tuple[str, Ids, Ids | None, Floats | None, str | None]


@dataclass(frozen=True, eq=False)
class Bags:
    """Groups of ids, each pooled into one row. Bag b is `ids[offsets[b]:offsets[b + 1]]`.

    `weights` has one number for each id. `combiner` is "sum", "mean" or "sqrtn", and defaults to
    the table's. An empty bag reads as zeros. The arrays are checked when they are used.
    """

    ids: ArrayLike
    offsets: ArrayLike
    weights: ArrayLike | None = None
    combiner: str | None = None

    def __len__(self) -> int:
        return max(len(self.offsets) - 1, 0)


@dataclass(frozen=True, eq=False)
class Rows:
    """Rows with their optimizer state. `rows` and each slot have one row for each id."""

    ids: Ids
    rows: Floats
    slots: dict[str, Floats]

    def __len__(self) -> int:
        return len(self.ids)


class _Versioned(Mapping[str, _Value]):
    def __init__(self, values: dict[str, _Value], version: int) -> None:
        self._values = values
        self.version = version

    def __getitem__(self, name: str) -> _Value:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._values!r}, version={self.version})"


class Pulled(_Versioned[Any]):
    """Rows by table: an array, or a tuple of them if several features were asked for.

    The rows of ids on a GPU are a `torch.Tensor` on that GPU.

    They hold every change up to `version`, and none after `newest_version`. The two can differ if
    the call spanned the nodes of a cluster, or was too large for one message.
    """

    def __init__(self, values: dict[str, Any], version: int, newest_version: int) -> None:
        super().__init__(values, version)
        self.newest_version = newest_version


class DenseParameters(_Versioned[Floats]):
    """The dense parameters by name, at `version`. In a cluster, some may be from a later one."""


def ids_of(value: ArrayLike | Bags) -> ArrayLike:
    return value.ids if isinstance(value, Bags) else value


def has_ids_on_gpu(value: ArrayLike | Bags) -> bool:
    return type(value) is not np.ndarray and on_gpu(ids_of(value))


def as_feature(table: str, value: ArrayLike | Bags) -> tuple[Feature, tuple[int, ...]]:
    """The feature as C++ takes it, and the shape of its rows without the last axis."""
    owner = Owner(table)
    if not isinstance(value, Bags):
        ids = as_ids(value, owner)
        return (table, ids, None, None, None), ids.shape
    ids = as_ids(value.ids, owner)
    offsets = as_ids(value.offsets, owner, "offsets")
    weights = None if value.weights is None else as_floats(value.weights, owner, "weights")
    check_bags(ids, offsets, weights, value.combiner, owner)
    return (table, ids, offsets, weights, value.combiner), (offsets.size - 1,)


def check_bags(
    ids: ArrayLike, offsets: ArrayLike, weights: ArrayLike | None, combiner: object, owner: Owner
) -> None:
    """Checks the shapes. The store checks the values."""
    for what, array in (("ids", ids), ("offsets", offsets), ("weights", weights)):
        if array is not None and array.ndim != 1:
            shape = tuple(array.shape)
            raise owner.error(f"the {what} of bags must have one axis, not the shape {shape}")
    if len(offsets) == 0:
        raise owner.error("bad offsets: there must be one more than there are bags")
    if not (combiner is None or (isinstance(combiner, str) and combiner.isascii())):
        raise owner.error(f"combiner must be 'sum', 'mean' or 'sqrtn', not {combiner!r}")
