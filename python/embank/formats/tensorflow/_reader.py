"""Finds the tables of a TensorFlow checkpoint, with their slots and step counts."""

import contextlib
import json
import os
import re
from pathlib import Path

from embank.errors import InvalidArgumentError
from embank.formats._files import damaged, missing, natural_order
from embank.formats._importing._guessing import attach_ids, guess_tables
from embank.formats._notes import apply_notes
from embank.formats._protobuf import parse_text
from embank.formats._report import listed
from embank.formats._source import ImportRequest, Layout, Source, matches
from embank.formats.tensorflow import NOTES_SUFFIX
from embank.formats.tensorflow._bundle import Bundle, checksum
from embank.formats.tensorflow._optimizers import Optimizers
from embank.formats.tensorflow._variables import Variables

IMPORT_OPTIONS = ("ids",)


def read(request: ImportRequest) -> Source:
    bundle = Bundle(_prefix(request.path), request.report)
    variables = Variables(bundle)
    optimizers = Optimizers(variables)
    source = Source(bundle.tensors, names=variables.names(), state=set(optimizers.state))
    step = variables.number("global_step")
    # A Saver numbers its checkpoints by the global step, and a tf.train.Checkpoint by their count.
    numbered = None if variables.object_based else re.search(r"-(\d{1,18})$", bundle.prefix.name)
    source.version = int(step[1]) if step else int(numbered[1]) if numbered else None
    source.details = {"shards": bundle.shards, "counters": {}}

    notes = Path(f"{bundle.prefix}{NOTES_SUFFIX}")
    current = notes.exists() and _notes_are_about(notes, bundle.index)
    noted = current and apply_notes(source, request, notes.read_bytes(), notes)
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
    name: str, layout: Layout, source: Source, optimizers: Optimizers, request: ImportRequest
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
        if (trained.kind, trained.generation) == ("sgd", 3) and "m" in trained.slots:
            request.report.warn(
                f"table {name!r}: Keras 2 saves a slot for SGD with any momentum, even 0, and does "
                "not say which. It has 0.9: set yours with table.alter(optimizer=embank.SGD(...))"
            )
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
    """False if TensorFlow has saved another checkpoint under this prefix since the export."""
    with contextlib.suppress(ValueError, KeyError, TypeError):  # apply_notes says what is wrong.
        return bool(json.loads(notes.read_bytes())["index_crc32c"] == checksum(index.read_bytes()))
    return True
