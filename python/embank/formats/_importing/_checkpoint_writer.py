"""Streams a source into a new checkpoint."""

import dataclasses
from pathlib import Path

import numpy as np

from embank import _native
from embank._arrays import Floats, as_name
from embank._options import to_json
from embank._pushes import as_tensors
from embank.errors import InvalidArgumentError
from embank.formats._dtypes import FLOATS, fits, to_float32
from embank.formats._importing._duplicate_ids import as_int64, check_distinct
from embank.formats._importing._selection import choose
from embank.formats._origin import Origin, Original
from embank.formats._report import Advance, Item, Report, progress_bar
from embank.formats._source import ImportRequest, Layout, Source
from embank.formats._tensors import Tensor, rows_per_block

_MAX_NAME_BYTES = 255
# Up to this size, the digits that a float64 table loses are kept for an export.
_MAX_FLOAT64_BYTES = 16 << 20


def write_checkpoint(
    format: str, source: Source, request: ImportRequest, folder: Path, progress: bool | None
) -> Report:
    tables, others = choose(source, request)
    if not tables and not others:
        raise InvalidArgumentError(f"{request.path} holds nothing to import")
    keys = [*(key for layout in tables.values() for key in layout.keys), *others]
    sizes = (source.tensors[key].bytes for key in keys)
    as_guessed = not source.has_notes and request == ImportRequest(request.path)
    origin = Origin(format, as_guessed, details=source.details)
    report = request.report
    versions = (request.version, source.version, max([0, *(t.steps for t in tables.values())]))
    report.version = max(1, next(version for version in versions if version is not None))

    builder = _native.CheckpointBuilder(folder, report.version)
    try:
        with progress_bar(progress, "import", sum(sizes)) as advance:
            job = _Import(builder, source, origin, report, advance)
            for name, layout in tables.items():
                if layout.ids is not None:
                    check_distinct(source.tensors[layout.ids], name, folder)
                job.add_table(as_name(name), layout)
            for key in others:
                job.add_tensor(key)
        if job.dense:
            builder.set_dense(as_tensors(job.dense))
        report.path = str(builder.publish(origin.to_extra()))
    except BaseException:
        builder.abandon()
        raise
    return report


@dataclasses.dataclass
class _Import:
    builder: "_native.CheckpointBuilder"
    source: Source
    origin: Origin
    report: Report
    advance: Advance
    dense: dict[str, Floats] = dataclasses.field(default_factory=dict)

    def add_table(self, name: str, layout: Layout) -> None:
        tensors = {key: self.source.tensors[key] for key in layout.keys}
        rows, dtype = tensors[layout.rows], layout.options["dtype"]
        try:
            self.builder.begin_table(name, to_json({"dim": rows.width, **layout.options}))
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{rows.file}: {error}") from None
        exact = self._add_rows(layout, tensors)
        self.builder.end_table(layout.steps)

        self.origin.tables[name] = dataclasses.replace(layout, options={})
        for key, tensor in tensors.items():
            self.origin.tensors[key] = Original(name, "table", tensor.dtype, list(tensor.shape))
        if not exact:
            self.report.warn(f"table {name!r}: its {rows.dtype} values are rounded to {dtype}")
            if rows.dtype == "float64" and layout.ids is None and rows.bytes <= _MAX_FLOAT64_BYTES:
                self.origin.keep(layout.rows, rows.read())
        captions = {key: tensor.caption or key for key, tensor in tensors.items()}
        remark = "row i has id i" if layout.ids is None else f"ids from {captions[layout.ids]}"
        if layout.slots:
            remark += f", {layout.options['optimizer']['kind']} after {layout.steps} steps"
        self.report.items.append(Item("table", name, dtype, rows.shape, remark))
        for slot, key in layout.slots.items():
            shape = tensors[key].shape
            self.report.items.append(Item("slot", slot, "float32", shape, f"from {captions[key]}"))

    def _add_rows(self, layout: Layout, tensors: dict[str, Tensor]) -> bool:
        """Gives whether the table holds every value exactly."""
        rows, dtype = tensors[layout.rows], layout.options["dtype"]
        row_bytes = sum(tensor.row_bytes for tensor in tensors.values())
        streams = [tensor.blocks(rows_per_block(row_bytes + 8)) for tensor in tensors.values()]
        start, exact = 0, True
        for arrays in zip(*streams, strict=True):
            block, count = dict(zip(tensors, arrays, strict=True)), len(arrays[0])
            ids = np.arange(start, start + count) if layout.ids is None else block.pop(layout.ids)
            floats = {
                key: to_float32(values, tensors[key].dtype).reshape(count, -1)
                for key, values in block.items()
            }
            slots = [(slot, floats[key]) for slot, key in layout.slots.items()]
            try:
                self.builder.add_rows(as_int64(ids), floats[layout.rows], slots)
            except InvalidArgumentError as error:
                with_bad_values = (
                    tensors[key].file_of(start + int(row))
                    for key, values in floats.items()
                    for row in np.flatnonzero(~np.isfinite(values).all(axis=1))
                )
                file = next(with_bad_values, rows.file_of(start))
                raise InvalidArgumentError(f"{file}: {error}") from None
            if exact and rows.dtype != dtype:
                exact = fits(floats[layout.rows], dtype) and (
                    rows.dtype != "float64"
                    or np.array_equal(block[layout.rows], floats[layout.rows])
                )
            start += count
            self.advance(count * row_bytes)
        return exact

    def add_tensor(self, key: str) -> None:
        tensor, name = self.source.tensors[key], as_name(self.source.name_of(key), "tensor")
        values = tensor.read()
        original = Original(name, "kept", tensor.dtype, list(tensor.shape), tensor.big_endian)
        self.origin.tensors[key] = original
        floats = to_float32(values, tensor.dtype) if tensor.dtype in FLOATS else None
        remark = ""
        if key in self.source.state:
            remark = "not a parameter"
        elif floats is not None and not np.isfinite(floats).all():
            remark = "not finite in float32"
        elif name in self.dense or not 0 < len(name.encode()) <= _MAX_NAME_BYTES:
            remark = "no dense parameter can have its name"
        elif floats is not None and floats.size:
            self.dense[name], original.role = floats, "dense"
        if original.role == "kept" or tensor.dtype == "float64":
            self.origin.keep(key, values)
        self.report.items.append(Item(original.role, name, tensor.dtype, tensor.shape, remark))
        self.advance(tensor.bytes)
