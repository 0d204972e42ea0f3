"""A weight matrix on its way into a table."""

import functools
import warnings
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from embank._arrays import Floats, Ids, Owner, as_count, as_floats, as_name
from embank._drafts import Draft
from embank._initializers import Initializer
from embank._layer_tables import Source, open_table
from embank._pretrained.moments import are_related, moments_of
from embank._pretrained.objection import Objection
from embank._spec import TableSpec, dtype_name, spec_json
from embank._table import Table

PART_BYTES = 4 << 20
_SAMPLE_NUMBERS = 1 << 16
# The least magnitude that each type rounds to infinity.
_TOO_LARGE = {"float16": 65520.0, "bfloat16": (2 - 2**-8) * 2.0**127}


class Pretrained:
    """A matrix, as an array or a tensor, whose row i is to be id i of the table `name`.

    `imported_as` has the names that an import may have given it. `copy_tables` changes `name` to
    the one that it finds.
    """

    def __init__(
        self,
        name: str,
        matrix: Any,
        combiner: str | None,
        options: dict[str, Any],
        *,
        frozen: bool = False,
        imported_as: Sequence[str] = (),
    ) -> None:
        self.name = as_name(name)
        if not hasattr(matrix, "is_meta") and not isinstance(matrix, np.ndarray):
            matrix = as_floats(matrix, Owner(name), "the weights")
        if matrix.ndim != 2 or 0 in matrix.shape:
            cause = f"the weights must be a matrix with rows and columns, not {tuple(matrix.shape)}"
            raise self.error(cause)
        self.matrix, self.frozen, self.imported_as = matrix, frozen, imported_as
        self.rows: int = matrix.shape[0]
        self.dim: int = matrix.shape[1]
        self.combiner, self.options = combiner, options
        # For a matrix with no values: what a new table starts from, or else why it cannot start.
        self.initializer: Initializer | str = (
            "the weights are on the meta device, and have no values"
        )
        self.zero_rows: list[int] = []  # Those that such a table stores from the start.
        self.is_tied = False  # Whether the model computes with the whole matrix.
        self.is_dense_import = False  # Whether `matrix` is now an imported dense parameter.
        self.earlier_readers: list[Any] = []  # Live layers that it may turn out to clash with.
        # Why the model may not read the table's rows, or not train them, until it loads a state.
        self.objection: Objection | None = None
        self._rows_per_part = max(PART_BYTES // (4 * self.dim + 8), 1)
        dtype = dtype_name(matrix.dtype)
        stored = dtype if dtype in _TOO_LARGE else "float32"
        self._new = {"vocabulary_size": self.rows, **options}
        for option, default in ("dtype", stored), ("combiner", combiner):
            if self._new.get(option) is None:
                self._new[option] = default
        self.vocabulary_size = self._new["vocabulary_size"]
        self._check_limits()

    @property
    def has_values(self) -> bool:
        return not getattr(self.matrix, "is_meta", False)

    @functools.cached_property
    def checksum(self) -> int | None:
        if not self.has_values:
            return None
        parts = (np.ascontiguousarray(part).data for _, part in self._parts())
        return functools.reduce(lambda so_far, part: zlib.crc32(part, so_far), parts, 0)

    @functools.cached_property
    def moments(self) -> list[float]:
        return moments_of(self._floats(self._sample())) if self.has_values else []

    def error(self, cause: str) -> Exception:
        return Owner(self.name).error(cause)

    def take_limits_of(self, spec: TableSpec) -> None:
        """For a copy into a table that exists."""
        self._new.update(dtype=spec.dtype, max_rows=spec.max_rows)
        self._check_limits()

    def check_values(self) -> None:
        if not self.has_values:
            if self.options.get("initializer") is None and isinstance(self.initializer, str):
                raise self.error(self.initializer)
            return
        dtype = dtype_name(self._new["dtype"])
        for ids, part in self._parts():
            finite = (np.abs(part) < _TOO_LARGE.get(dtype, np.inf)).all(axis=1)
            if not finite.all():
                cause = f"holds a NaN, an infinity or a number too large for {dtype}"
                raise self.error(f"row {ids[finite.argmin()]} of the weights {cause}")

    def check_fits(self, store: Source) -> None:
        """Refuses an existing table that differs from what was stated, or cannot hold every id."""
        limit = store.table(self.name).spec.vocabulary_size
        if limit is not None and limit < self.rows:
            cause = f"it exists with a vocabulary_size of {limit}, too small for {self.rows} rows"
            raise self.error(cause)
        open_table(store, self.name, self.dim, self.combiner, self.options)

    def is_held_by(self, table: Table) -> bool:
        """Whether the table has these very rows, up to rounding."""
        return self.has_values and all(
            np.allclose(table.pull(ids), part, rtol=1e-5, atol=1e-7) for ids, part in self._parts()
        )

    def is_related_to(self, table: Table) -> bool:
        """Whether the table's rows and these weights seem to come from one training."""
        sample = self._sample()
        ids = np.arange(*sample.indices(self.rows))
        return self.has_values and are_related(self._floats(sample), table.pull(ids))

    def is_small(self) -> bool:
        return self.rows <= self._rows_per_part or not self.has_values

    def new_spec(self) -> str:
        options = dict(self._new)
        if not self.has_values and options.get("initializer") is None:
            options["initializer"] = self.initializer
        return spec_json(self.name, self.dim, **options)

    def copy_into(self, draft: Draft) -> None:
        if self.has_values:
            for ids, part in self._parts():
                draft.assign(ids, part)
        elif self.zero_rows:
            draft.assign(self.zero_rows, np.zeros((len(self.zero_rows), self.dim), np.float32))

    def warn_of_evictions(self, store: Source) -> None:
        if self._new.get("max_rows") is None or not self.has_values:
            return
        if (lost := self.rows - len(store.table(self.name))) > 0:
            warnings.warn(
                f"table {self.name!r}: max_rows holds for each partition, and evicted {lost} of "
                f"the {self.rows} pretrained rows. Set it 20% above their number to keep all",
                stacklevel=1,
            )

    def _check_limits(self) -> None:
        for option in ("vocabulary_size", "max_rows") if self.has_values else ("vocabulary_size",):
            limit = self._new.get(option)
            if limit is not None and as_count(limit, f"table {self.name!r}: {option}") < self.rows:
                raise self.error(f"{self.rows} rows do not fit a {option} of {limit}")

    def _sample(self) -> slice:
        return slice(None, None, -(-self.rows * self.dim // _SAMPLE_NUMBERS))

    def _floats(self, rows: slice) -> Floats:
        return as_floats(self.matrix[rows], Owner(self.name), "the weights")

    def _parts(self) -> Iterator[tuple[Ids, Floats]]:
        for start in range(0, self.rows, self._rows_per_part):
            part = self._floats(slice(start, start + self._rows_per_part))
            yield np.arange(start, start + len(part)), part
