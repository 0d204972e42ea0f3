"""Copies weight matrices into new tables, a few MiB at a time."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
import torch

import embank
from embank._arrays import Floats, Owner, as_count, as_floats, as_name
from embank._drafts import Draft, create_draft, publish
from embank._layer_tables import Source, open_table
from embank._spec import dtype_name, spec_json
from embank.torch._converting.copy_turns import Turns
from embank.torch._inputs import padding_id, table_error
from embank.torch._ranks import is_embedded, is_first_rank

ModuleT = TypeVar("ModuleT", bound=torch.nn.Module)

PART_BYTES = 4 << 20
_HALF_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


class Pretrained:
    """A matrix whose row i is to be id i of the table `name`."""

    def __init__(
        self, name: str, matrix: Any, combiner: str | None, options: dict[str, Any]
    ) -> None:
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
        self._rows_per_part = max(PART_BYTES // (4 * self.dim + 8), 1)
        self._combiner, self.options = combiner, options
        dtype = dtype_name(matrix.dtype)
        stored = dtype if dtype in _HALF_DTYPES else "float32"
        self._new = {"vocabulary_size": self.rows, **options}
        for option, default in ("dtype", stored), ("combiner", combiner):
            if self._new.get(option) is None:
                self._new[option] = default
        self.vocabulary_size = self._new["vocabulary_size"]
        for option in "vocabulary_size", "max_rows":
            limit = self._new.get(option)
            if limit is not None and as_count(limit, f"table {name!r}: {option}") < self.rows:
                raise table_error(name, f"{self.rows} rows do not fit a {option} of {limit}")

    def as_layer(
        self, kind: type[ModuleT], store: Source, padding_idx: int | None, **options: Any
    ) -> ModuleT:
        """Copies the matrix if its table is new, and gives a layer of this `kind` on the table."""
        options["padding_idx"] = padding_id(padding_idx, self.vocabulary_size, self.name)
        copy_tables(store, [self])
        layer = kind(store, self.name, self.dim, **options, **self.options)
        return self.match_placement(layer)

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

    def check_fits(self, store: Source) -> None:
        """Refuses an existing table that differs from what was stated, or cannot hold every id."""
        limit = store.table(self.name).spec.vocabulary_size
        if limit is not None and limit < self.rows:
            cause = f"it exists with a vocabulary_size of {limit}, too small for {self.rows} rows"
            raise table_error(self.name, cause)
        open_table(store, self.name, self.dim, self._combiner, self.options)

    def is_small(self) -> bool:
        return self.rows <= self._rows_per_part

    def create_draft(self, store: embank.Store) -> Draft:
        return create_draft(store, self.name, spec_json(self.name, self.dim, **self._new))

    def copy_into(self, draft: Draft) -> None:
        for ids, part in self._parts():
            draft.assign(ids, part)

    def warn_of_evictions(self, store: embank.Store) -> None:
        if self._new.get("max_rows") is None:
            return
        if (lost := self.rows - len(store.table(self.name))) > 0:
            warnings.warn(
                f"table {self.name!r}: max_rows holds for each partition, and evicted {lost} of "
                f"the {self.rows} pretrained rows. Set it 20% above their number to keep all",
                stacklevel=1,
            )

    def _parts(self) -> Iterator[tuple[Any, Floats]]:
        count = self._rows_per_part
        for start in range(0, self.rows, count):
            part = as_floats(self._matrix[start : start + count], Owner(self.name), "the weights")
            yield np.arange(start, start + len(part)), part


def copy_tables(store: Source, sources: list[Pretrained]) -> None:
    """Creates the missing tables, in one change. A table that is there already keeps its rows."""
    if isinstance(store, embank.Checkpoint):
        for source in sources:
            source.check_fits(store)
        return
    missing = _missing(store, sources)
    # As DDP does with dense parameters, all start from the weights of rank 0.
    if missing and not (is_first_rank() or is_embedded(store)):
        Turns(store, [source.name for source in missing]).wait_for_first_rank()
        missing = _missing(store, sources)
    for source in missing:
        source.check_values()
    for source in sources:
        if source not in missing:
            source.check_fits(store)
    turns = Turns(store, [source.name for source in missing])
    with contextlib.ExitStack() as stack:
        drafts: dict[Pretrained, Draft] = {}
        for source in missing:
            if turns.is_published(source.name):
                continue
            draft = stack.enter_context(source.create_draft(store))
            # For a model with many small tables, asking about each would cost more than its copy.
            if (drafts and source.is_small()) or turns.wait_for_turn(source.name, draft.id):
                source.copy_into(draft)
                drafts[source] = draft
        if drafts:
            publish(store, [(draft, "keep") for draft in drafts.values()])
    for source in drafts:
        source.warn_of_evictions(store)


def _missing(store: embank.Store, sources: list[Pretrained]) -> list[Pretrained]:
    names = set(store.tables())
    return [source for source in sources if source.name not in names]
