"""Tells a restart from a clash of names, when a matrix's table exists already.

A restart, another worker and an evaluator build the same model, perhaps with other random weights.
So a model is taken for a different one only if

- its class or the shapes of its weights are not those that the table was made from;
- the model that reads the table is still alive in this thread; or
- nothing has trained the table, and the weights cannot be another draw of the same initializer.

A model that passes may still not go with the rows. That shows only if it then loads no state.
"""

import gc
import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from embank._checkpoint import Checkpoint
from embank._job import pushed_tables
from embank._layer_tables import Source
from embank._marks import outdated
from embank._pretrained.matrix import Pretrained
from embank._pretrained.moments import STANDARD_NORMAL, are_alike
from embank._pretrained.objection import Objection
from embank._pretrained.readers import (
    Reader,
    Variable,
    forget_reader,
    readers_of,
    was_converted_onto,
)
from embank._provenance import Origin
from embank._store import Store
from embank.errors import ConflictError

_MOST_NAME_LENGTH = 80


@dataclass(frozen=True)
class Model:
    """What `convert` knows of a model besides its matrices. `from_pretrained` knows nothing."""

    name: str = ""  # Of its class.
    shapes: Sequence[Any] = ()  # Of its other weights, in any form that JSON takes.
    is_evaluator: bool = False  # It is frozen, or not in training mode.
    has_prefix: bool = False
    variable: Variable | None = None

    @property
    def signature(self) -> tuple[str, int]:
        return self.name[:_MOST_NAME_LENGTH], zlib.crc32(json.dumps(self.shapes).encode())

    def origin_of(self, source: Pretrained) -> Origin:
        return Origin(*self.signature, source.rows, source.frozen, source.checksum, source.moments)


def check_same_model(
    store: Source, source: Pretrained, origin: Origin | None, model: Model
) -> None:
    if origin is None:
        return
    if source.rows < origin.rows and store.table(source.name).spec.vocabulary_size != source.rows:
        raise clash(source, model, f"it was made from a matrix of {origin.rows} rows")
    if not (model.name and origin.model) or model.signature == (origin.model, origin.layout):
        return
    # Any number of models may share a matrix that none of them trains.
    if not (source.frozen and origin.frozen and source.checksum == origin.checksum is not None):
        other = " with other layers or sizes" if model.signature[0] == origin.model else ""
        raise clash(source, model, f"it was made from another model, a {origin.model}{other}")


def check_no_live_rival(
    store: Source, source: Pretrained, origin: Origin | None, model: Model
) -> None:
    """Sets the source's `earlier_readers`, for those that may still prove to be other models."""
    if _has_live_rival(store, source, origin, model):
        gc.collect()  # A model that the program has let go may still be kept by a cycle.
        if _has_live_rival(store, source, origin, model):
            raise clash(source, model, "another model in this process reads it")


def check_same_start(
    store: Source, source: Pretrained, origin: Origin | None, model: Model
) -> None:
    """For a table of a model that has never been trained."""
    if origin is None or not source.has_values or source.checksum == origin.checksum:
        return
    if model.name and not origin.model:
        return  # The user filled it for this model.
    if origin.checksum is None:
        cause = "it was started from an initializer, and has none of these weights"
    elif (model.name or not source.frozen) and _is_fresh(source, origin, model):
        return
    else:
        cause = "it was made from other weights, and has never been trained"
    if not source.is_held_by(store.table(source.name)):
        raise clash(source, model, cause)


def note_objections(store: Store, origins: dict[Pretrained, Origin | None], model: Model) -> None:
    """For the tables that a model is to keep, and that it would use wrongly unless it resumes."""
    if not model.name:
        return
    # Rows that any state would load onto are the user's own choice.
    suspects = set(outdated(store, {source.name: b"" for source in origins}))
    pushed = pushed_tables(store._handle.client())
    for source, origin in origins.items():
        if source.name in suspects:
            was_trained_here = source.name in pushed and was_converted_onto(store, source.name)
            source.objection = _objection(store, source, origin, model, was_trained_here)


def _objection(
    store: Store, source: Pretrained, origin: Origin | None, model: Model, was_trained_here: bool
) -> Objection | None:
    table = store.table(source.name)
    has_other_weights = origin is not None and origin.model and origin.checksum != source.checksum
    is_other_stage = has_other_weights and source.is_related_to(table)
    is_next_run = table.steps and was_trained_here
    if not (is_other_stage or is_next_run) or source.is_held_by(table):
        return None
    cause = (
        "its rows are from another point of the training than this model's weights"
        if is_other_stage
        else "an earlier model of this program has trained it, as in a sweep or over folds"
    )
    error = f"{clash(source, model, cause)}. To go on from a checkpoint, load it after convert"
    return Objection(store, source.name, error, allows_reading=not is_other_stage)


def forget_replaced_readers(store: Source, source: Pretrained, model: Model) -> None:
    for layer, reader in readers_of(store, source.name).items():
        if reader.is_replaced_in(model.variable):
            forget_reader(layer)


def clash(source: Pretrained, model: Model, cause: str, *, can_reuse: bool = True) -> ConflictError:
    own = 'pass prefix="student/" or the like' if model.name else "choose another name"
    reuse = ". If its rows are meant for this model, pass reuse=True" if can_reuse else ""
    return ConflictError(
        f"table {source.name!r} exists, and {cause}. For a table with this model's own weights, "
        f"{own}, or remove that one with store.drop_table{reuse}"
    )


def _has_live_rival(store: Source, source: Pretrained, origin: Origin | None, model: Model) -> bool:
    undecided = []
    for layer, reader in readers_of(store, source.name).items():
        are_models = bool(model.name) and reader.model is not None
        if origin is None and not are_models:
            continue  # The user filled this table, and has named it.
        if reader.is_replaced_in(model.variable) or source.checksum == reader.checksum is not None:
            follows = model.is_evaluator and store.table(source.name).steps
            undecided += [layer] if are_models and not follows else []
        elif not _only_reads(store, source, origin, model, reader):
            return True
    source.earlier_readers = undecided
    return False


def _only_reads(
    store: Source, source: Pretrained, origin: Origin | None, model: Model, reader: Reader
) -> bool:
    """Whether a second model is there for the first one's rows, and has none of its own to lose."""
    if isinstance(store, Checkpoint):
        return True
    table = store.table(source.name)
    if not source.has_values:
        return reader.checksum is not None or model.is_evaluator or table.steps > 0
    if (
        model.is_evaluator
        and table.steps
        and origin is not None
        and _is_fresh(source, origin, model)
    ):
        return True
    return source.is_held_by(table)


def _is_fresh(source: Pretrained, origin: Origin, model: Model) -> bool:
    """Whether the weights look like those of the table's model, just after it was built."""
    if origin.moments and are_alike(source.moments, origin.moments):
        return source.frozen or not origin.frozen
    # The first run may have loaded weights over torch's initial ones, which a later run need not.
    is_student = origin.frozen and not source.frozen
    return bool(model.name) and not is_student and are_alike(source.moments, STANDARD_NORMAL)
