"""A DLRM's weights as arrays: one fused table with offsets, or the column slice of one rank.

shard = embank.formats.dlrm.load("nvidia-checkpoint", rank=1, world_size=4)
shard.fused[shard.offsets[2] + 7]  # columns dim/4 to dim/2 of id 7 of feature 2
embank.formats.dlrm.save("new-checkpoint", [shard0, shard1, shard2, shard3])
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeAlias

import numpy as np

from embank._arrays import ArrayLike, Ids, Owner, as_count, as_floats, as_ids, as_name, as_path
from embank._checkpoint import Checkpoint
from embank.errors import InvalidArgumentError
from embank.formats._dtypes import Array, from_float32, in_numpy
from embank.formats._exporting._model import ExportRequest, Model
from embank.formats._exporting._plans import TablePlan
from embank.formats._exporting._row_files import Target, append
from embank.formats._exporting._staging import staged_folder
from embank.formats._files import natural_order, system_errors
from embank.formats._importing._checkpoint_writer import write_checkpoint
from embank.formats._report import Item, Report, finished
from embank.formats._source import ImportRequest
from embank.formats._tensors import MemoryTensor, Tensor, joined, rows_per_block
from embank.formats.dlrm import _reader, _writer

__all__ = ["Weights", "load", "save", "to_checkpoint"]

_Path: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class Weights:
    """What one rank holds: its columns of every feature, and the whole MLPs.

    `features` are by name, in the order of their numbers. If they agree in width, `fused` is all of
    them in one matrix, with the same memory, and feature j starts at row `offsets[j]`.
    """

    features: dict[str, Array]
    dense: dict[str, Array]
    _fused: Array | None = None

    @property
    def fused(self) -> Array:
        if self._fused is None:
            raise InvalidArgumentError("the features differ in width, and so cannot be fused")
        return self._fused

    @property
    def offsets(self) -> Ids:
        """One more than there are features: the last is the number of rows."""
        return np.cumsum([0, *map(len, self.features.values())], dtype=np.int64)


Slice: TypeAlias = Weights | Mapping[str, ArrayLike] | ArrayLike


@dataclass(frozen=True)
class _Table:
    """Holds the rows of one or more features. `fill(out, columns)` reads them."""

    heights: dict[str, int]
    dtype: str
    dim: int
    fill: Callable[[Array, slice], None]


def load(source: _Path | Checkpoint, rank: int = 0, world_size: int = 1) -> Weights:
    """The columns of `rank`, from NVIDIA's folder or from a checkpoint of embank.

    It takes the memory of what it gives, and a few blocks more. `world_size` must divide the width.
    """
    if as_count(rank, "rank") >= as_count(world_size, "world_size"):
        raise InvalidArgumentError(f"rank must be below world_size {world_size}, not {rank}")
    path = Path(as_path(source, "the source"))
    with system_errors(path), _opened(source, path) as (tables, dense):
        for table in tables:
            if table.dim % world_size:
                raise InvalidArgumentError(
                    f"{next(iter(table.heights))} has {table.dim} columns, "
                    f"which {world_size} ranks cannot share equally"
                )
        heights = [sum(table.heights.values()) for table in tables]
        widths = [table.dim // world_size for table in tables]
        fused = None
        if len(set(widths)) == 1:
            fused = np.empty((sum(heights), widths[0]), np.result_type(*(t.dtype for t in tables)))
            outputs = np.split(fused, np.cumsum(heights)[:-1])
        else:
            outputs = [np.empty(s, t.dtype) for t, *s in zip(tables, heights, widths, strict=True)]
        features: dict[str, Array] = {}
        for table, output, width in zip(tables, outputs, widths, strict=True):
            table.fill(output, slice(rank * width, (rank + 1) * width))
            features |= _split(output, table.heights)
    return Weights(features, dense, fused)


def save(
    dest: _Path,
    slices: Slice | Sequence[Slice],
    offsets: ArrayLike | None = None,
    dense: Mapping[str, ArrayLike] | None = None,
    *,
    chunk_rows: int = _writer.CHUNK_ROWS,
) -> Report:
    """Joins the ranks' columns, a block at a time, and writes NVIDIA's folder.

    `slices` has one item for each rank, in order: a `Weights`, a dict of features, or a fused
    matrix, which needs `offsets`. A single item needs no list. `dense` defaults to rank 0's.
    """
    features, layers = _tensors(slices, offsets, dense)
    path = Path(as_path(dest, "the destination"))
    report = Report(str(path.absolute()))
    if as_count(chunk_rows, "chunk_rows") == 0:
        raise InvalidArgumentError("chunk_rows must be at least 1")
    _writer.check_file_names([*features, *layers], report)
    with system_errors(path), staged_folder(path, ".npy") as folder:
        for name, rows in features.items():
            chunks = _writer.start_chunks(
                folder, {name: rows.height}, rows.dtype, rows.width, chunk_rows
            )
            append(([block] for block in rows.blocks()), [Target(*chunks)])
            report.items.append(Item("table", name, rows.dtype, rows.shape))
        for name, layer in layers.items():
            _writer.write_variable(folder, name, layer.read())
            report.items.append(Item("dense", name, layer.dtype, layer.shape))
    return finished(report)


def to_checkpoint(
    checkpoint_dir: _Path,
    slices: Slice | Sequence[Slice],
    offsets: ArrayLike | None = None,
    dense: Mapping[str, ArrayLike] | None = None,
    *,
    fused: str | None = None,
) -> Report:
    """As `save`, but into a checkpoint: with a table for each feature, or the one `fused`."""
    features, layers = _tensors(slices, offsets, dense)
    folder = Path(as_path(checkpoint_dir, "the checkpoint folder"))
    request = ImportRequest(
        Path("the slices"), tables=[*features] if fused is None else (), fused=fused
    )
    source = _reader.source_of({**features, **layers}, request)
    with system_errors(folder):
        return finished(write_checkpoint("dlrm", source, request, folder, False))


@contextlib.contextmanager
def _opened(source: _Path, path: Path) -> Iterator[tuple[list[_Table], dict[str, Array]]]:
    if not isinstance(source, Checkpoint) and any(path.glob("*.npy")):
        found = _reader.read(ImportRequest(path))
        rows = {name: found.tensors.pop(layout.rows) for name, layout in found.tables.items()}
        yield (
            [_Table({n: t.height}, t.dtype, t.width, partial(_copy, t)) for n, t in rows.items()],
            {found.name_of(key): tensor.read() for key, tensor in found.tensors.items()},
        )
        return
    with Checkpoint(source) as checkpoint:
        model = Model(checkpoint, "dlrm", ExportRequest(path, slots=False))
        model.survey(False)
        tables = [
            _Table(heights, plan.rows.dtype, plan.table.spec.dim, partial(_gather, plan))
            for plan, heights in _writer.variables_of(model)
        ]
        tables.sort(key=lambda table: natural_order(next(iter(table.heights))))
        yield tables, {tensor.name: tensor.values for tensor in model.tensors_in(in_numpy)}


def _copy(tensor: Tensor, out: Array, columns: slice) -> None:
    start = 0
    for block in tensor.blocks():
        out[start : start + len(block)] = block[:, columns]
        start += len(block)


def _gather(plan: TablePlan, out: Array, columns: slice) -> None:
    if plan.table.count < plan.height:
        step = rows_per_block(plan.table.row_bytes)
        with plan.table.initial_rows(plan.height) as initial:
            for start in range(0, plan.height, step):
                ids = np.arange(start, min(start + step, plan.height))
                out[ids] = initial(ids).rows[:, columns]
    for ids, (rows,) in plan.pages():
        out[ids] = rows[:, columns]


def _split(matrix: Array, heights: Mapping[str, int]) -> dict[str, Array]:
    return dict(zip(heights, np.split(matrix, np.cumsum([*heights.values()])[:-1]), strict=True))


def _tensors(
    slices: Slice | Sequence[Slice],
    offsets: ArrayLike | None,
    dense: Mapping[str, ArrayLike] | None,
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The features at full width, and the dense parameters."""
    ranks = list(slices) if isinstance(slices, list | tuple) else [slices]
    if not ranks:
        raise InvalidArgumentError("there must be a slice for at least one rank")
    held = [_features_of(each, offsets, f"rank {rank}") for rank, each in enumerate(ranks)]
    described = [{name: (t.dtype, t.shape) for name, t in each.items()} for each in held]
    for rank, own in enumerate(described):
        if own != described[0]:
            raise InvalidArgumentError(f"rank {rank} holds {own}, and rank 0 {described[0]}")
    if dense is None:
        dense = ranks[0].dense if isinstance(ranks[0], Weights) else {}
    return (
        {name: joined([features[name] for features in held], axis=1) for name in held[0]},
        {as_name(name): _tensor(values, "dense", name) for name, values in dense.items()},
    )


def _features_of(held: Slice, offsets: ArrayLike | None, rank: str) -> dict[str, Tensor]:
    if isinstance(held, Weights):
        held = held.features
    if not isinstance(held, Mapping):
        matrix = _tensor(held, rank, "fused").read()
        if offsets is None or matrix.ndim != 2:
            raise InvalidArgumentError("a fused table must be a matrix, and needs offsets")
        starts = as_ids(offsets, Owner("fused"), "offsets").reshape(-1)
        # The number of rows may be left out at the end.
        sizes = np.diff(starts if len(matrix) in starts[-1:] else np.append(starts, len(matrix)))
        if len(starts) == 0 or starts[0] != 0 or (sizes < 0).any():
            raise InvalidArgumentError(
                f"offsets must rise from 0 to at most the {len(matrix):,} rows, not {starts}"
            )
        held = _split(matrix, _writer.feature_names(sizes.tolist()))
    features = {as_name(name): _tensor(rows, rank, name) for name, rows in held.items()}
    for name, rows in features.items():
        feature = _reader.FEATURE.fullmatch(name)
        if len(rows.shape) != 2 or (feature and int(feature[2]) != rows.height):
            raise Owner(name).error(f"{rank} holds the shape {rows.shape} of it")
    return features


def _tensor(values: ArrayLike, holder: str, name: str) -> Tensor:
    """float16 stays, and all else becomes float32, as in NVIDIA's files."""
    if isinstance(values, np.ndarray) and values.dtype in (np.float16, np.float32):
        return MemoryTensor(holder, values.dtype.name, values)
    dtype = "float16" if str(getattr(values, "dtype", "")).endswith(".float16") else "float32"
    return MemoryTensor(holder, dtype, from_float32(as_floats(values, Owner(name), "it"), dtype))
