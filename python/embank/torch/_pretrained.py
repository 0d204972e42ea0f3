"""Copies weight matrices into new tables, a few MiB at a time."""

import functools
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
import torch

import embank
from embank._arrays import Floats, Owner, as_count, as_floats, as_name
from embank._layer_tables import open_table
from embank._spec import dtype_name
from embank.torch._copy_claims import copy_once, is_whole, wait_for_first_rank
from embank.torch._inputs import padding_id, table_error
from embank.torch._ranks import is_embedded, is_first_rank

ModuleT = TypeVar("ModuleT", bound=torch.nn.Module)

PART_BYTES = 4 << 20
_HALF_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


class Pretrained:
    """A matrix whose row i is to be id i of the table `name`."""

    def __init__(self, name: str, matrix: Any, combiner: str, options: dict[str, Any]) -> None:
        self.name = as_name(name)
        if isinstance(matrix, torch.Tensor):
            if matrix.layout is not torch.strided or matrix.is_nested:
                raise table_error(name, "the weights must be a plain tensor, not sparse or nested")
            matrix = matrix.detach()
        elif not isinstance(matrix, np.ndarray):
            matrix = as_floats(matrix, Owner(name), "the weights")
        if matrix.ndim != 2 or 0 in matrix.shape:
            cause = f"the weights must be a matrix with rows and columns, not {tuple(matrix.shape)}"
            raise table_error(name, cause)
        self._matrix = matrix
        self.rows: int = matrix.shape[0]
        self.dim: int = matrix.shape[1]
        self._combiner, self._given = combiner, options
        dtype = dtype_name(matrix.dtype)
        stored = dtype if dtype in _HALF_DTYPES else "float32"
        self._new = {"vocabulary_size": self.rows, "dtype": stored, **options}
        self.vocabulary_size = self._new["vocabulary_size"]
        for option in "vocabulary_size", "max_rows":
            limit = self._new.get(option)
            if limit is not None and as_count(limit, f"table {name!r}: {option}") < self.rows:
                raise table_error(name, f"{self.rows} rows do not fit a {option} of {limit}")

    def as_layer(
        self, kind: type[ModuleT], store: embank.Store, padding_idx: int | None, **options: Any
    ) -> ModuleT:
        """Copies the matrix if its table is new, and gives a layer of this `kind` on the table."""
        options["padding_idx"] = padding_id(padding_idx, self.vocabulary_size, self.name)
        copy_tables(store, [self])
        layer = kind(store, self.name, self.dim, **options, **self.options_in(store))
        return self.match_placement(layer)

    def options_in(self, store: embank.Store) -> dict[str, Any]:
        """The options that match the existing table, which may have been made in another way."""
        spec = store.table(self.name).spec
        limit = None if spec.vocabulary_size is None else self.rows
        return {"vocabulary_size": limit, "dtype": spec.dtype, **self._given}

    def match_placement(self, layer: ModuleT) -> ModuleT:
        """`layer`, with the output dtype and device that torch's would have for this matrix."""
        matrix = self._matrix
        if not isinstance(matrix, torch.Tensor) or not matrix.is_floating_point():
            return layer
        return layer.to(matrix.dtype) if matrix.is_meta else layer.to(matrix.device, matrix.dtype)

    def check_values(self) -> None:
        if getattr(self._matrix, "is_meta", False):
            raise table_error(self.name, "the weights are on the meta device, and have no values")
        dtype = dtype_name(self._new["dtype"])
        for ids, part in self._parts():
            stored = torch.tensor(part, dtype=_HALF_DTYPES.get(dtype, torch.float32), device="cpu")
            finite = stored.isfinite().all(dim=1).numpy()
            if not finite.all():
                cause = f"holds a NaN, an infinity or a number too large for {dtype}"
                raise table_error(self.name, f"row {ids[finite.argmin()]} of the weights {cause}")

    def check_fits(self, store: embank.Store) -> None:
        open_table(store, self.name, self.dim, self._combiner, self.options_in(store))

    def copy(self, store: embank.Store) -> Iterator[None]:
        table = store.create_table(self.name, self.dim, **{"combiner": self._combiner, **self._new})
        for ids, part in self._parts():
            yield
            table.assign(ids, part)
        if self._new.get("max_rows") is not None and (lost := self.rows - len(table)) > 0:
            warnings.warn(
                f"table {self.name!r}: max_rows holds for each partition, and evicted {lost} of "
                f"the {self.rows} pretrained rows. Set it 20% above their number to keep all",
                stacklevel=1,
            )

    def _parts(self) -> Iterator[tuple[Any, Floats]]:
        count = max(PART_BYTES // (4 * self.dim + 8), 1)
        for start in range(0, self.rows, count):
            part = as_floats(self._matrix[start : start + count], Owner(self.name), "the weights")
            yield np.arange(start, start + len(part)), part


def copy_tables(store: embank.Store, sources: list[Pretrained]) -> None:
    """Returns when all their tables are whole. One that was there already keeps its rows."""
    names = store.tables()
    missing = [source for source in sources if not is_whole(names, source.name)]
    for source in missing:
        source.check_values()
    for source in sources:
        if source not in missing:
            source.check_fits(store)
    # As DDP does with dense parameters, all start from the weights of rank 0.
    deferring = not (is_first_rank() or is_embedded(store))
    for source in missing:
        deferring = deferring and wait_for_first_rank(store, source.name)
        copy_once(store, source.name, source.rows, functools.partial(source.copy, store))
