"""TensorFlow's V2 checkpoints and SavedModel variables, name-based and object-based."""

import contextlib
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
from embank.formats._files import damaged, library, missing, natural_order
from embank.formats._guessing import attach_ids, guess_tables
from embank.formats._model import Model
from embank.formats._notes import apply_notes
from embank.formats._planning import Abilities, Contents
from embank.formats._protobuf import DTYPE_CODES, parse_text
from embank.formats._report import listed
from embank.formats._source import Layout, Request, Source, matches
from embank.formats._staging import require_free, staged_in
from embank.formats._tensorflow_bundle import Bundle, checksum
from embank.formats._tensorflow_optimizers import Optimizers
from embank.formats._tensorflow_variables import Variables
from embank.formats._tensors import FileTensor

IMPORT_OPTIONS = ("ids",)
EXPORT_OPTIONS = ("layout", "rows", "shards")

_NOTES = ".embank.json"
_SHARD_BYTES = 32 << 20  # TensorFlow needs all of a shard in memory to write it.
_OPTIMIZER_NAMES = {"sgd": "SGD", "rowwise_adagrad": "RowwiseAdagrad"}


def _slot_key(name: str, slot: str, kind: str) -> str:
    optimizer = _OPTIMIZER_NAMES.get(kind, kind.capitalize())
    return f"{name}/{optimizer}/{'vhat' if slot == 'vmax' else slot}"


_ABILITIES = Abilities(
    "on request",
    slot_key=_slot_key,
    advice="write its ids too with --layout keyed, or export it as parquet or safetensors",
)


def read(request: Request) -> Source:
    bundle = Bundle(_prefix(request.path), request.report)
    variables = Variables(bundle)
    optimizers = Optimizers(variables)
    source = Source(bundle.tensors, names=variables.names(), state=set(optimizers.state))
    step = variables.number("global_step")
    # A Saver numbers its checkpoints by the global step, and a tf.train.Checkpoint by their count.
    numbered = None if variables.object_based else re.search(r"-(\d{1,18})$", bundle.prefix.name)
    source.version = int(step[1]) if step else int(numbered[1]) if numbered else None
    source.details = {"shards": bundle.shards, "counters": {}}

    notes = Path(f"{bundle.prefix}{_NOTES}")
    noted = _notes_are_about(notes, bundle.index) and apply_notes(
        source, request, notes.read_bytes(), notes
    )
    if not noted:
        guess_tables(source, request, sliced=bundle.sliced, hints=variables.labels)
    if request.ids is not None:
        attach_ids(source, request, variables.keys.get(request.ids, request.ids))
    for name, layout in [*source.tables.items(), *source.layers.items()]:
        trained = optimizers.of(layout.rows)
        steps, counters = optimizers.steps(trained)
        for counter in counters:
            source.details["counters"].setdefault(counter, []).append(layout.rows)
        if not noted:
            layout.steps = steps if steps is not None else source.version or 0
            wanted = source.tables.get(name) is layout or matches(request.tables, name, layout.rows)
            if wanted and not layout.slots:
                _attach_optimizer(name, layout, source, optimizers, request)
    if optimizers.unmatched and not noted:
        unmatched = listed([source.name_of(key) for key in optimizers.unmatched])
        request.report.warn(f"no table takes these slots, as their owner is unclear: {unmatched}")
    return source


def _attach_optimizer(
    name: str, layout: Layout, source: Source, optimizers: Optimizers, request: Request
) -> None:
    trained = optimizers.of(layout.rows)
    slots = trained.own_slots()
    widths = {slot: source.tensors[key].width for slot, key in (slots or {}).items()}
    options = optimizers.options(trained, widths, source.tensors[layout.rows].width)
    if slots is None or options is None:
        request.report.warn(
            f"table {name!r}: embank has no optimizer like its {trained.kind or 'own'} with the "
            f"slots {listed(list(trained.slots))}, so it starts without any"
        )
    else:
        layout.slots, layout.options = slots, {"optimizer": options}
        if "gradient_accumulator" in trained.slots and "v" in slots and request.steps is None:
            request.report.warn(
                "the optimizer accumulates gradients, so its step count is one of batches: "
                "give Adam's t with --steps"
            )


def _prefix(path: Path) -> Path:
    if Path(f"{path}.index").is_file():
        return path
    if path.name in ("saved_model.pb", "checkpoint") and path.is_file():
        path = path.parent
    if not path.is_dir():
        if path.suffix in (".keras", ".h5", ".hdf5"):
            raise InvalidArgumentError(f"{path} is Keras's own format: use model.export first")
        prefix = Path(re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(path)))
    elif (path / "variables").is_dir():
        prefix = path / "variables" / "variables"
    elif (path / "checkpoint").is_file():
        prefix = _newest_in(path / "checkpoint")
    else:
        names = sorted((index.stem for index in path.glob("*.index")), key=natural_order)
        if not names:
            raise missing(path / "*.index")
        if len({re.sub(r"\d+", "", name) for name in names}) != 1:
            raise InvalidArgumentError(f"{path} has the prefixes {listed(names)}: give one")
        prefix = path / names[-1]
    if not Path(f"{prefix}.index").is_file():
        raise missing(f"{prefix}.index")
    return prefix


def _newest_in(state: Path) -> Path:
    named = os.fsdecode(parse_text("State", state.read_bytes(), state).model_checkpoint_path)
    if not named:
        raise damaged(state, "it names no checkpoint: give the prefix")
    beside = state.parent / Path(named).name  # The folder may have been moved.
    return beside if Path(f"{beside}.index").exists() else state.parent / named


def _notes_are_about(notes: Path, index: Path) -> bool:
    """TensorFlow may have saved under the same prefix since."""
    if not notes.exists():
        return False
    with contextlib.suppress(ValueError, KeyError, TypeError):  # apply_notes says what is wrong.
        return bool(json.loads(notes.read_bytes())["index_crc32c"] == checksum(index.read_bytes()))
    return True


class _Piece(NamedTuple):
    """An argument of SaveV2."""

    key: str
    extent: str
    dtype: str
    values: Array


def write(model: Model) -> None:
    prefix, whole_folder = model.order.path, model.order.wants_folder
    if whole_folder:
        prefix = prefix / "model.ckpt"
        model.report.path = str(prefix.absolute())
    require_free(Path(f"{prefix}.index"))
    _advance_counters(model)
    contents = Contents(model, _ABILITIES, DTYPE_CODES.__contains__)
    shards = model.order.shards or model.details.get("shards", 1)
    tf = _tensorflow()
    with staged_in(prefix.parent) as stage:
        scratch, merged = stage.absolute() / "temp", stage.absolute() / prefix.name
        scratch.mkdir()
        tables = [
            (key, tensor)
            for index, plan in enumerate(contents.plans)
            for key, tensor in plan.write_bare(scratch / str(index)).items()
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
        if model.order.shards and len(parts) > shards:
            model.report.warn(f"{len(parts)} shards were written, so that each fits in memory")
        if contents.needs_notes:
            notes = json.loads(contents.notes)
            notes["index_crc32c"] = checksum(Path(f"{merged}.index").read_bytes())
            Path(f"{merged}{_NOTES}").write_text(json.dumps(notes))
        # TensorFlow finds a folder's checkpoint only through this file.
        if whole_folder and (state := prefix.with_name("checkpoint")).exists():
            model.report.warn(f"{state} is left as it is, so give {prefix} to load the export")
        elif whole_folder:
            (stage / "checkpoint").write_text(f'model_checkpoint_path: "{prefix.name}"\n')


def _tensorflow() -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    return library("tensorflow", "tensorflow")


def _advance_counters(model: Model) -> None:
    """So that TensorFlow's optimizer goes on from the steps that were taken here."""
    progress = {
        layout.rows: (table.steps - layout.steps, table.spec.optimizer)
        for table in model.tables.values()
        if (layout := model.imported_layout(table))
    }
    for tensor in model.tensors:
        tables = [
            progress[k]
            for k in model.details.get("counters", {}).get(tensor.key, ())
            if k in progress
        ]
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
