"""Writes a name-based checkpoint with TensorFlow's own SaveV2, a shard at a time."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from embank._optimizers import Adam
from embank.errors import InvalidArgumentError, OutOfCapacityError
from embank.formats._dtypes import STRING, Array
from embank.formats._exporting._model import Model
from embank.formats._exporting._plans import Capabilities, ExportPlan
from embank.formats._exporting._staging import require_free, staged_in
from embank.formats._files import import_optional
from embank.formats._protobuf import DTYPE_CODES
from embank.formats._tensors import FileTensor
from embank.formats.tensorflow import NOTES_SUFFIX
from embank.formats.tensorflow._bundle import checksum

EXPORT_OPTIONS = ("layout", "rows", "shards")
_SHARD_BYTES = 32 << 20  # TensorFlow needs all of a shard in memory to write it.
_OPTIMIZER_NAMES = {"sgd": "SGD", "rowwise_adagrad": "RowwiseAdagrad"}


def _slot_key(name: str, slot: str, kind: str) -> str:
    optimizer = _OPTIMIZER_NAMES.get(kind, kind.capitalize())
    return f"{name}/{optimizer}/{'vhat' if slot == 'vmax' else slot}"


_CAPABILITIES = Capabilities(
    "on request",
    slot_key=_slot_key,
    advice="write its ids too with --layout keyed, or export it as parquet or safetensors",
)


class _Piece(NamedTuple):
    """An argument of SaveV2."""

    key: str
    extent: str
    dtype: str
    values: Array


def write(model: Model) -> None:
    prefix, whole_folder = model.request.path, model.request.wants_folder
    if whole_folder:
        prefix = prefix / "model.ckpt"
        model.report.path = str(prefix.absolute())
    require_free(Path(f"{prefix}.index"))
    _advance_counters(model)
    contents = ExportPlan(model, _CAPABILITIES, DTYPE_CODES.__contains__)
    shards = model.request.shards or model.details.get("shards", 1)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    tf = import_optional("tensorflow", "tensorflow")
    with staged_in(prefix.parent) as stage:
        scratch, merged = stage.absolute() / "temp", stage.absolute() / prefix.name
        scratch.mkdir()
        tables = [
            (key, tensor)
            for index, plan in enumerate(contents.plans)
            for key, tensor in plan.write_raw(scratch / str(index)).items()
        ]
        whole = [_Piece(t.key, "", t.dtype, t.values) for t in contents.tensors]
        whole += [_Piece(key, "", t.dtype, t.read()) for key, t in tables if not t.height]
        parts: list[bytes] = []
        try:
            for pieces in _shards([each for each in tables if each[1].height], whole, shards):
                parts.append(os.fsencode(scratch / f"part-{len(parts):05}"))
                _save(tf, parts[-1], pieces)
            tf.raw_ops.MergeV2Checkpoints(
                checkpoint_prefixes=parts,
                destination_prefix=os.fsencode(merged),
                delete_old_dirs=False,
            )
        except tf.errors.OpError as error:
            full = isinstance(error, tf.errors.ResourceExhaustedError)
            kind = OutOfCapacityError if full else InvalidArgumentError
            raise kind(f"{prefix}: TensorFlow cannot write it: {error.message}") from None
        shutil.rmtree(scratch)
        if model.request.shards and len(parts) > shards:
            model.report.warn(f"{len(parts)} shards were written, so that each fits in memory")
        if contents.needs_notes:
            notes = json.loads(contents.notes)
            notes["index_crc32c"] = checksum(Path(f"{merged}.index").read_bytes())
            Path(f"{merged}{NOTES_SUFFIX}").write_text(json.dumps(notes))
        # TensorFlow finds a folder's checkpoint only through this file.
        if whole_folder and (state := prefix.with_name("checkpoint")).exists():
            model.report.warn(f"{state} is left as it is, so give {prefix} to load the export")
        elif whole_folder:
            (stage / "checkpoint").write_text(f'model_checkpoint_path: "{prefix.name}"\n')


def _advance_counters(model: Model) -> None:
    """Adds the steps taken since the import to the counters of TensorFlow's optimizer."""
    progress = {
        layout.rows: (table.steps - layout.steps, table.spec.optimizer)
        for table in model.tables.values()
        if (layout := model.imported_layout(table))
    }
    counters = model.details.get("counters", {})
    for tensor in model.tensors:
        tables = [progress[key] for key in counters.get(tensor.key, ()) if key in progress]
        steps, optimizer = max(tables, key=lambda each: each[0], default=(0, None))
        if steps > 0 and (power := re.search(r"beta([12])_power", tensor.key)):
            if isinstance(optimizer, Adam):
                factor = optimizer.betas[int(power[1]) - 1] ** steps
                tensor.values = np.array(tensor.values * factor, tensor.values.dtype)
        elif steps > 0:
            tensor.values = np.array(tensor.values + steps, tensor.values.dtype)


def _shards(
    tables: list[tuple[str, FileTensor]], whole: list[_Piece], count: int
) -> Iterator[list[_Piece]]:
    """Shard i has the ith range of rows of each table, and is cut further if it is too large."""
    pieces, size = whole, 0
    for shard in range(min(count, max([1, *(tensor.height for _, tensor in tables)]))):
        for key, tensor in tables:
            share, longer = divmod(tensor.height, count)
            first = shard * share + min(shard, longer)
            end = first + share + (shard < longer)
            step = max(1, _SHARD_BYTES // tensor.row_bytes)
            for start in range(first, end, step):
                height = min(step, end - start)
                if pieces and size + height * tensor.row_bytes > _SHARD_BYTES:
                    yield pieces
                    pieces, size = [], 0
                pieces.append(_slice(key, tensor, start, height))
                size += height * tensor.row_bytes
        if pieces:
            yield pieces
        pieces, size = [], 0


def _slice(key: str, tensor: FileTensor, start: int, height: int) -> _Piece:
    extents = ":".join([f"{start},{height}", *"-" * (len(tensor.shape) - 1)])
    shape = (height, *tensor.shape[1:])
    values = FileTensor(tensor.file, tensor.dtype, shape, start * tensor.row_bytes).read()
    return _Piece(key, " ".join([*map(str, tensor.shape), extents]), tensor.dtype, values)


def _save(tf: Any, prefix: bytes, pieces: list[_Piece]) -> None:
    """Empties `pieces`, so that their memory is free before the next are read."""
    names, extents, tensors = [], [], []
    with tf.device("/cpu:0"):
        while pieces:
            key, extent, dtype, values = pieces.pop()
            kind = tf.as_dtype(DTYPE_CODES[dtype])
            names.append(key)
            extents.append(extent)
            tensors.append(
                tf.constant(values if dtype == STRING else values.view(kind.as_numpy_dtype), kind)
            )
        tf.raw_ops.SaveV2(
            prefix=prefix, tensor_names=names, shape_and_slices=extents, tensors=tensors
        )
