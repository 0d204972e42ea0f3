"""Writes ElasticDL's protocol buffers piece by piece, because a shard may not fit in memory."""

import hashlib
from pathlib import Path

import numpy as np

from embank._arrays import Ids
from embank.errors import InvalidArgumentError
from embank.formats._dtypes import STRING, Array
from embank.formats._exporting._model import Model, OtherTensor
from embank.formats._exporting._plans import Capabilities, TablePlan, check_distinct_keys
from embank.formats._exporting._staging import require_free, require_room, staged_folder
from embank.formats._protobuf import DTYPE_CODES, field_head, message, varint
from embank.formats._tensors import bytes_of, grouped
from embank.formats.elasticdl import INITIALIZERS, VERSION_FOLDER, shard_file_name

EXPORT_OPTIONS = ("shards",)
_MAX_MESSAGE_BYTES = 2**31 - 1
_USUAL_SHARD_BYTES = 1 << 30
_CAPABILITIES = Capabilities("always", slots=False, floats=("float32", "float64"))


def write(model: Model) -> None:
    if model.version > _MAX_MESSAGE_BYTES:
        raise InvalidArgumentError(f"version {model.version} is too large for ElasticDL's int32")
    plans = [TablePlan(model, name, _CAPABILITIES) for name in model.tables]
    check_distinct_keys([plan.stem for plan in plans])
    tensors = model.tensors_in(lambda dtype: dtype in DTYPE_CODES and dtype != STRING)
    size = sum(part.bytes for plan in plans for part in plan.parts)
    count = model.request.shards or max(
        model.details.get("shards", 1), -(-size // _USUAL_SHARD_BYTES)
    )
    folder = model.request.path
    if not (named := VERSION_FOLDER.fullmatch(folder.name)):
        folder = folder / f"version-{model.version}"
    elif int(named[1]) != model.version:
        raise InvalidArgumentError(f"{folder}: the checkpoint is of version {model.version}")
    require_free(folder)
    with staged_folder(folder, ".ckpt") as stage:
        require_room(stage, size)
        files = [stage / shard_file_name(index, count) for index in range(count)]
        head = b"\x08" + varint(model.version) + b"".join(_info(model, plan) for plan in plans)
        for file in files:
            file.write_bytes(head)
        for tensor in tensors:
            _append_dense(files[_dense_shard(tensor.name, count)], tensor)
        for plan in plans:
            _append_table(files, plan)
    for plan in plans:
        remark = "" if plan.stem == plan.name else f"as {plan.stem}"
        model.report.items += [item._replace(remark=remark) for item in plan.items()]
    model.report.items += [tensor.item()._replace(remark="") for tensor in tensors]


def _info(model: Model, plan: TablePlan) -> bytes:
    spec = plan.table.spec
    initializer = model.details.get("initializers", {}).get(plan.table.name)
    if initializer is None:
        initializer = spec.initializer.kind if spec.initializer.kind in INITIALIZERS else "uniform"
    info = message(
        "TableInfo",
        name=plan.stem.encode(),
        dim=spec.dim,
        initializer=initializer.encode(),
        dtype=DTYPE_CODES[plan.rows.dtype],
    ).SerializeToString()
    return field_head(2, len(info)) + bytes(info)


def _dense_shard(name: str, count: int) -> int:
    return int(hashlib.sha256(name.encode()).hexdigest(), 32) % count


def _nested(number: int, head: bytes, rest: int) -> bytes:
    """The start of a field that holds `head`, and then `rest` bytes more."""
    return field_head(number, len(head) + rest) + head


def _entry_head(number: int, name: str, value_head: bytes, rest: int) -> bytes:
    return _nested(number, _nested(1, name.encode(), 0) + _nested(2, value_head, rest), rest)


def _tensor_head(dtype: str, shape: tuple[int, ...], size: int) -> bytes:
    dims = {"dim": [{"size": extent} for extent in shape]}
    head = message("TensorHead", dtype=DTYPE_CODES[dtype], shape=dims)
    return bytes(head.SerializeToString()) + field_head(4, size)


def _reserve(file: Path, head: bytes, rest: int) -> int:
    """Appends `head`, and gives where the room for the `rest` starts."""
    with file.open("ab") as stream:
        stream.write(head)
        start = stream.tell()
        if start + rest > _MAX_MESSAGE_BYTES:
            raise InvalidArgumentError(
                f"{file.name} would pass a protocol buffer's limit of 2 GiB: use more --shards"
            )
        stream.truncate(start + rest)
    return start


def _write_at(file: Path, position: int, data: bytes | memoryview) -> int:
    with file.open("r+b") as stream:
        stream.seek(position)
        return position + stream.write(data)


def _append_dense(file: Path, tensor: OtherTensor) -> None:
    data = bytes_of(tensor.values)
    head = _tensor_head(tensor.dtype, tensor.values.shape, len(data))
    _write_at(file, _reserve(file, _entry_head(3, tensor.name, head, len(data)), len(data)), data)


def _append_table(files: list[Path], plan: TablePlan) -> None:
    """Scans the table twice, to measure and to write, since a field starts with its size."""
    count, part = len(files), plan.rows
    heights, id_bytes = np.zeros(count, np.int64), np.zeros(count, np.int64)
    for batch in plan.table.batches((), lambda _: None):
        ids = np.concatenate([page.ids for page in batch])
        heights += np.bincount(ids % count, minlength=count)
        id_bytes += np.bincount(ids % count, _varint_sizes(ids), count).astype(np.int64)
    rows_at, ids_at = [], []
    for file, height, packed in zip(files, heights.tolist(), id_bytes.tolist(), strict=True):
        own = part._replace(shape=(height, part.shape[1]))
        ids_head = field_head(2, packed)
        rest = own.bytes + len(ids_head) + packed
        head = _nested(1, _tensor_head(own.dtype, own.shape, own.bytes), own.bytes)
        rows_at.append(_reserve(file, _entry_head(4, plan.stem, head, rest), rest))
        ids_at.append(_write_at(file, rows_at[-1] + own.bytes, ids_head))
    ids_end = (id_bytes + ids_at).tolist()
    for pages in plan.batches():
        all_ids = np.concatenate([ids for ids, _ in pages])
        all_rows = np.concatenate([rows for _, (rows,) in pages])
        for shard, (ids, rows) in grouped(all_ids % count, count, [all_ids, all_rows]):
            rows_at[shard] = _write_at(files[shard], rows_at[shard], bytes_of(rows))
            ids_at[shard] = _write_at(files[shard], ids_at[shard], _packed(ids))
    assert ids_at == ids_end, "the two scans of the table differ"


def _varint_sizes(ids: Ids) -> Array:
    limits = np.array([1 << bits for bits in range(7, 64, 7)], np.uint64)
    return 1 + np.searchsorted(limits, ids.view(np.uint64), side="right")


def _packed(ids: Ids) -> bytes:
    field = bytes(message("Ids", ids=ids.tolist()).SerializeToString())
    return field[-int(_varint_sizes(ids).sum()) :]
