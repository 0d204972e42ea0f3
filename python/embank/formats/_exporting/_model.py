"""What an export has to write: the tables, and the other tensors in their old dtypes."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from embank._checkpoint import Checkpoint
from embank._provenance import provenances_of
from embank.errors import InvalidArgumentError, NotFoundError
from embank.formats._dtypes import Array, fits, from_float32, to_float32, with_lost_digits
from embank.formats._exporting._stored_table import ROWS, StoredTable
from embank.formats._importing._selection import renamed, require_matches
from embank.formats._origin import PREFIX, Origin, Original
from embank.formats._report import Advance, Item, Report, listed, progress_bar
from embank.formats._slots import slot_widths
from embank.formats._source import Layout, matches


@dataclass(frozen=True)
class ExportRequest:
    """The arguments of `export_checkpoint`."""

    path: Path
    only: Sequence[str] = ()
    rename: Mapping[str, str] = field(default_factory=dict)
    layout: Literal["matrix", "keyed"] | None = None
    rows: Mapping[str, int] = field(default_factory=dict)
    slots: bool | None = None
    shards: int | None = None
    chunk_rows: int | None = None
    fused: str | None = None
    sizes: Sequence[int] = ()
    wants_folder: bool = field(default=False, compare=False)  # It is one, or ends in a slash.
    report: Report = field(default_factory=Report, compare=False)


@dataclass
class OtherTensor:
    """A tensor outside the tables. `name` is its name in the store, and `key` in the export."""

    name: str
    key: str
    dtype: str
    values: Array
    is_dense: bool
    big_endian: bool = False

    def item(self) -> Item:
        remark = "" if self.key == self.name else f"as {self.key}"
        role: Literal["dense", "kept"] = "dense" if self.is_dense else "kept"
        return Item(role, self.name, self.dtype, self.values.shape, remark)


class Model:
    """The part of a checkpoint that is exported, as a format's writer gets it.

    `same_format` is whether it goes back to the format that it was imported from.
    """

    def __init__(self, checkpoint: Checkpoint, format: str, request: ExportRequest) -> None:
        self.format, self.request, self.report = format, request, request.report
        self.version = self.report.version = checkpoint.version
        self.origin = Origin.from_extra(checkpoint.extra, checkpoint.path)
        self.same_format = self.origin.format == format
        self.details = self.origin.details if self.same_format else {}
        self.advance: Advance = lambda count: None
        self._checkpoint = checkpoint

        names = checkpoint.tables()
        known = provenances_of(checkpoint, names)
        self.tensors = self._other_tensors([name for name in names if known[name].is_dense_import])
        if request.only:
            require_matches(request.only, names + [t.name for t in self.tensors], checkpoint.path)
            names = [name for name in names if matches(request.only, name)]
            self.tensors = [tensor for tensor in self.tensors if matches(request.only, tensor.name)]
        for name in request.rows:
            if name not in names:
                raise InvalidArgumentError(f"rows: the export has no table {name!r}")
        new_names = renamed(names, request.rename, checkpoint.path)
        self.tables = {
            new_names[name]: StoredTable(checkpoint, name, known[name].paddings) for name in names
        }

    def survey(self, progress: bool | None) -> None:
        with progress_bar(progress, "check", None) as advance:
            for table in self.tables.values():
                dtypes = {part: old.dtype for part, old in self.originals(table).items()}
                if dtypes.get(ROWS) == table.spec.dtype:
                    del dtypes[ROWS]
                table.survey(dtypes, advance)

    def imported_layout(self, table: StoredTable) -> Layout | None:
        """The tensors that the table was imported from, in any format, or None if it was not."""
        layout = self.origin.tables.get(table.name)
        if layout and self.origin.tensors[layout.rows].shape[1] == table.spec.dim:
            return layout
        return None

    def originals(self, table: StoredTable) -> dict[str, Original]:
        """The tensors of the table's rows and slots, if it was imported from this same format."""
        if not self.same_format or not (layout := self.imported_layout(table)):
            return {}
        keys = {ROWS: layout.rows, **layout.slots}
        return {part: self.origin.tensors[key] for part, key in keys.items()}

    def as_imported(self) -> bool:
        """Whether the files will be like their source, which could be read without notes."""
        return (
            self.same_format
            and self.origin.as_guessed
            and self.request == ExportRequest(self.request.path, shards=self.request.shards)
            and all(
                (layout := self.imported_layout(table)) is not None
                and table.spec.imported
                and table.steps == layout.steps
                for table in self.tables.values()
            )
            and {t.key for t in self.tensors} <= set(self.origin.tensors)
        )

    def tensors_in(self, holds: Callable[[str], bool]) -> list[OtherTensor]:
        """The tensors whose dtype the format `holds`. bfloat16 becomes float32 if it must."""
        for tensor in self.tensors:
            if tensor.dtype == "bfloat16" and not holds(tensor.dtype):
                tensor.values, tensor.dtype = to_float32(tensor.values, tensor.dtype), "float32"
        if lost := [tensor.name for tensor in self.tensors if not holds(tensor.dtype)]:
            self.report.warn(f"left out, as {self.format} lacks their dtype: {listed(lost)}")
        return [tensor for tensor in self.tensors if holds(tensor.dtype)]

    def dtype_for(self, what: str, old: str, exact: bool) -> str:
        """The dtype to write. After training, the `old` one may not hold the values exactly."""
        if exact:
            return old
        if self.format == "tensorflow":  # It restores a variable only from its own dtype.
            self.report.warn(f"{what} is rounded to {old}, its dtype in TensorFlow")
            return old
        self.report.warn(f"{what} no longer fits {old}, and is written as float32")
        return "float32"

    def warn_of_omissions(self) -> None:
        """Warns of what no format can hold: the checkpoint's extras, and dense slots."""
        if self.request.only:
            return
        if others := [name for name in self._checkpoint.extra if not name.startswith(PREFIX)]:
            self.report.warn(f"left out: the checkpoint's extra {listed(others)}")
        manifest = Path(self._checkpoint.path, "manifest.json")
        dense = json.loads(manifest.read_bytes())["dense"] if manifest.exists() else None
        if dense and dense["steps"] and (slots := slot_widths(dense["optimizer"], 1)):
            self.report.warn(f"left out: the slots {listed(list(slots))} of the dense parameters")

    def _other_tensors(self, superseded: list[str]) -> list[OtherTensor]:
        """`superseded` names the tables that have taken over from a dense parameter."""
        try:
            dense = dict(self._checkpoint.pull_dense() or {})
        except NotFoundError:
            dense = {}
        for name in superseded:
            dense.pop(name if name in dense else f"{name}.weight", None)
        tensors = []
        for key, old in self.origin.tensors.items():
            values, dtype = self.origin.kept(key), old.dtype
            if old.role == "dense" and old.name in dense:
                trained = dense.pop(old.name)
                if dtype == "float64" and values is not None:
                    values = with_lost_digits(trained, values)
                else:
                    dtype = self.dtype_for(repr(old.name), dtype, fits(trained, dtype))
                    values = from_float32(trained, dtype)
            elif old.role != "kept" or values is None:
                continue
            own_key = key if self.same_format else old.name
            tensors.append(
                OtherTensor(old.name, own_key, dtype, values, old.role == "dense", old.big_endian)
            )
        # A new dense parameter replaces a kept tensor of its name.
        tensors = [tensor for tensor in tensors if tensor.name not in dense]
        return tensors + [OtherTensor(name, name, "float32", dense[name], True) for name in dense]
