"""Decides which tensors a table becomes in a format, and fills them."""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from embank._batches import Rows
from embank._options import to_json
from embank.errors import InvalidArgumentError
from embank.formats._dtypes import FLOATS, Array, from_float32, storage, with_lost_digits
from embank.formats._exporting._model import Model, OtherTensor
from embank.formats._exporting._row_files import Page, Target, append, scatter
from embank.formats._exporting._staging import require_room
from embank.formats._exporting._stored_table import ROWS, StoredTable, parts_of
from embank.formats._notes import OPTIONS, notes_text
from embank.formats._report import Item, listed
from embank.formats._source import Layout
from embank.formats._tensors import FileTensor, Shape

# A matrix whose height is not given may pad with this much, or with 16 times what is stored.
_FREE_FILLER_BYTES = 256 << 20


class Part(NamedTuple):
    key: str
    dtype: str
    shape: Shape

    def at(self, file: object, offset: int = 0) -> FileTensor:
        return FileTensor(file, self.dtype, self.shape, offset)

    @property
    def bytes(self) -> int:
        return self.at("").bytes


@dataclass(frozen=True)
class Capabilities:
    """What a format can hold. With ids "on request", its users expect a matrix."""

    ids: Literal["never", "on request", "when needed", "always"]
    slots: bool = True
    floats: Sequence[str] = FLOATS
    slot_key: Callable[[str, str, str], str] = lambda name, slot, kind: f"{name}/slots/{slot}"
    advice: str = "export it as parquet or safetensors, which keep ids"


class TablePlan:
    """The tensors that one table is exported as.

    `values` has the rows and then the slots. `ids` is None for a matrix, whose row i has id i.
    """

    def __init__(
        self, model: Model, name: str, capabilities: Capabilities, height: int | None = None
    ) -> None:
        self.name, self.table, self._model = name, model.tables[name], model
        imported = model.imported_layout(self.table)
        old = imported if model.same_format and name == self.table.name else None
        matrix_height = _matrix_height(model, self.table, capabilities, imported, height)
        self.height = self.table.count if matrix_height is None else matrix_height
        if old and (old.ids is None) != (matrix_height is not None):
            old = None

        self.ids = self._ids_part(old) if matrix_height is None else None
        keys = {ROWS: old.rows if old else f"{name}/rows" if self.ids else name}
        for slot in self._slots(capabilities):
            key = capabilities.slot_key(name, slot, self.table.spec.optimizer.kind)
            keys[slot] = old.slots.get(slot, key) if old else key
        self.values = {part: self._part(part, key, capabilities) for part, key in keys.items()}
        self.rows = self.values[ROWS]
        self.parts = [*([self.ids] if self.ids else []), *self.values.values()]
        self._digits = model.origin.kept(imported.rows) if imported else None

    @property
    def stem(self) -> str:
        """The table's name in formats that always have ids. It undoes a rename by the import."""
        return self.rows.key.removesuffix("/rows")

    def _ids_part(self, old: Layout | None) -> Part:
        if old is None or old.ids is None:
            return Part(f"{self.name}/ids", "int64", (self.height,))
        original = self._model.origin.tensors[old.ids]
        limits = np.iinfo(original.dtype)
        fit = limits.bits == 64 or limits.min <= self.table.low <= self.table.high <= limits.max
        return Part(old.ids, original.dtype if fit else "int64", (self.height, *original.shape[1:]))

    def _slots(self, capabilities: Capabilities) -> list[str]:
        model, slots = self._model, list(self.table.slots)
        if model.request.slots is False or not slots:
            return []
        came_without_slots = set(model.originals(self.table)) == {ROWS}
        if not capabilities.slots:
            why = "as the format has no place for them"
        elif model.format == "safetensors" and came_without_slots and model.request.slots is None:
            why = "so that the file loads as its source did. --slots keeps them"
        else:
            return slots
        model.report.warn(f"table {self.name!r}: its slots {listed(slots)} are left out, {why}")
        return []

    def _part(self, part: str, key: str, capabilities: Capabilities) -> Part:
        spec = self.table.spec
        dtype = spec.dtype if part == ROWS else "float32"
        shape: Shape = (self.height, self.table.slots.get(part, spec.dim))
        if original := self._model.originals(self.table).get(part):
            what = f"table {self.name!r}" if part == ROWS else repr(key)
            dtype = self._model.dtype_for(what, original.dtype, part not in self.table.inexact)
            shape = shape[:1] if len(original.shape) == 1 and shape[1] == 1 else shape
        return Part(key, dtype if dtype in capabilities.floats else "float32", shape)

    def pages(self) -> Iterator[Page]:
        """The stored rows that are exported, in no order."""
        return itertools.chain.from_iterable(self.batches())

    def batches(self) -> Iterator[list[Page]]:
        """The same pages, a few MiB at a time."""
        dropped = 0
        for batch in self.table.batches(self.values, self._model.advance):
            if self.ids is None and (self.table.low < 0 or self.table.high >= self.height):
                dropped += sum(map(len, batch))
                batch = [_below(self.height, page) for page in batch]
                dropped -= sum(map(len, batch))
            yield [(page.ids, self._encoded(page)) for page in batch]
        if dropped:
            self._model.report.warn(
                f"table {self.name!r}: {dropped:,} ids outside [0, {self.height}) are left out"
            )

    def write(self, targets: Mapping[str, Target], scratch: Path) -> None:
        """Fills the `targets`, which are by key."""
        require_room(scratch, sum(part.bytes for part in self.parts))
        in_order = [targets[part.key] for part in self.parts]
        if self.ids is not None:
            dtype = storage(self.ids.dtype)
            pages = ([ids.astype(dtype, copy=False), *arrays] for ids, arrays in self.pages())
            append(pages, in_order)
            return
        with self.table.initial_rows(self.height) as initial:
            scatter(self.batches(), in_order, lambda ids: self._encoded(initial(ids)), scratch)

    def write_raw(self, scratch: Path) -> dict[str, FileTensor]:
        """Writes scratch files of raw numbers, for a library that takes rows only in order."""
        files = {part.key: part.at(scratch / str(i)) for i, part in enumerate(self.parts)}
        scratch.mkdir()
        for file in files.values():
            Path(file.file).touch()
        self.write({key: Target(file, is_scratch=True) for key, file in files.items()}, scratch)
        return files

    def _encoded(self, page: Rows) -> list[Array]:
        floats = parts_of(page)
        arrays = [from_float32(floats[name], part.dtype) for name, part in self.values.items()]
        if self._digits is not None and self.rows.dtype == "float64":
            known = (page.ids >= 0) & (page.ids < len(self._digits))
            arrays[0][known] = with_lost_digits(page.rows[known], self._digits[page.ids[known]])
        return arrays

    def layout(self) -> Layout:
        options = json.loads(to_json({name: getattr(self.table.spec, name) for name in OPTIONS}))
        slots = {slot: part.key for slot, part in self.values.items() if slot != ROWS}
        if self.table.slots and not slots:
            del options["optimizer"]
        if self.rows.dtype == "float16":
            options["dtype"] = "float16"
        ids = self.ids.key if self.ids else None
        return Layout(self.rows.key, ids, slots, options, self.table.steps)

    def items(self) -> list[Item]:
        remark = f"with ids in {self.ids.key}" if self.ids else "row i has id i"
        if (gaps := self.height - self.table.count) > 0:
            remark += f", initial rows for {gaps:,} ids that are not stored"
        _, *slots = self.values.items()
        return [
            Item("table", self.name, self.rows.dtype, self.rows.shape, remark),
            *(Item("slot", slot, part.dtype, part.shape, f"as {part.key}") for slot, part in slots),
        ]


def _below(height: int, page: Rows) -> Rows:
    inside = (page.ids >= 0) & (page.ids < height)
    slots = {slot: values[inside] for slot, values in page.slots.items()}
    return Rows(page.ids[inside], page.rows[inside], slots)


def _matrix_height(
    model: Model,
    table: StoredTable,
    capabilities: Capabilities,
    imported: Layout | None,
    required: int | None,
) -> int | None:
    """The height of the matrix to write, or None if the table is to be written with its ids."""
    layout, asked = model.request.layout, model.request.rows.get(table.name)
    if layout == "keyed" and capabilities.ids == "never":
        raise InvalidArgumentError(f"this export cannot hold ids: {capabilities.advice}")
    if layout == "keyed" and asked is not None:
        raise InvalidArgumentError("--rows makes a matrix, and so does not go with --layout keyed")
    if layout == "keyed" or capabilities.ids == "always":
        return None
    if asked is not None:
        return asked
    may_key = layout is None and capabilities.ids == "when needed"
    came_keyed = model.same_format and imported is not None and imported.ids is not None
    if came_keyed and layout is None and capabilities.ids != "never":
        return None

    known = required if required is not None else table.spec.vocabulary_size
    if known is None and imported is not None and imported.ids is None:
        known = model.origin.tensors[imported.rows].shape[0]
    height = max(known or 0, table.high + 1)
    filler_bytes = (height - max(table.count, known or 0)) * table.row_bytes
    too_sparse = filler_bytes > max(_FREE_FILLER_BYTES, 16 * table.count * table.row_bytes)
    outgrown = known is not None and height > known
    if table.low < 0 or too_sparse or (outgrown and required is not None):
        if may_key:
            return None
        matrix = "a matrix" if required is None else f"its matrix of {required:,} rows"
        raise InvalidArgumentError(
            f"table {table.name!r} has {table.count:,} ids from {table.low} to {table.high}, which "
            f"{matrix} cannot hold: {capabilities.advice}. Or write only the ids below N, with "
            f"--rows {table.name}=N"
        )
    if may_key and height > max(table.count, known or 0):
        return None
    if outgrown:
        model.report.warn(f"table {table.name!r} has grown from {known:,} rows to {height:,}")
    return height


class ExportPlan:
    """All that an export writes, under distinct keys."""

    def __init__(
        self, model: Model, capabilities: Capabilities, holds: Callable[[str], bool]
    ) -> None:
        self.plans = [TablePlan(model, name, capabilities) for name in model.tables]
        self.tensors: list[OtherTensor] = model.tensors_in(holds)
        self.parts = [part for plan in self.plans for part in plan.parts]
        taken = {part.key for part in self.parts}
        for tensor in self.tensors:
            if tensor.key in taken:
                tensor.key = f"dense/{tensor.key}"
            self.parts.append(Part(tensor.key, tensor.dtype, tensor.values.shape))
        check_distinct_keys([part.key for part in self.parts])
        model.report.items += [item for plan in self.plans for item in plan.items()]
        model.report.items += [tensor.item() for tensor in self.tensors]
        self.needs_notes = not model.as_imported()
        self.notes = notes_text(
            model.version,
            {plan.name: plan.layout() for plan in self.plans},
            {tensor.key: tensor.name for tensor in self.tensors},
            [t.key for t in self.tensors if not t.is_dense and t.dtype in FLOATS],
        )


def check_distinct_keys(keys: Sequence[str]) -> None:
    seen: set[str] = set()
    for key in keys:
        if key in seen:
            raise InvalidArgumentError(f"two tensors would be written as {key!r}: use --rename")
        seen.add(key)
