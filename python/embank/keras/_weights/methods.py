"""Makes the methods by which a model's weights come and go cover its tables."""

import functools
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.saving import saving_api

import embank
from embank._trainer_rows.keeper import RowKeeper
from embank.keras._saving.files import unburying, writing
from embank.keras._training.gradients import ANCHOR_SIZE
from embank.keras._weights.anchor import Anchor, anchors_as_marks, anchors_of
from embank.keras._weights.checkpoints import callback_of
from embank.keras._weights.restoring import Restoration, gathering

# In Keras's error for a weight of another shape.
_ANCHOR_FOR_MATRIX = re.compile(rf"\({ANCHOR_SIZE},\).{{1,40}}\(\d+, \d+\)")


class _HeldMark(np.ndarray[Any, Any]):
    """A mark that keeps its rows within reach. So do its copies, but not its pickles."""

    held: Any

    def __array_finalize__(self, original: Any) -> None:
        self.held = getattr(original, "held", None)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.array(self).__reduce_ex__(protocol)


def extend_models() -> None:
    """A layer or a model without tables works as before."""
    keras.layers.Layer.get_weights = _extended(keras.layers.Layer.get_weights, _get_weights)
    keras.layers.Layer.set_weights = _extended(keras.layers.Layer.set_weights, _set_weights)
    # A model's methods call these, and modules such as `keras.saving` and `tf.keras.models` export
    # them.
    modules = [each for name, each in list(sys.modules.items()) if name.startswith("keras.")]
    for name, extension in ("save_model", _save), ("save_weights", _save), ("load_weights", _load):
        original = getattr(saving_api, name)
        extended = unburying()(_extended(original, extension))
        for module in modules:
            if vars(module).get(name) is original:
                setattr(module, name, extended)


def _extended(original: Callable[..., Any], extension: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def extended(model: Any, *args: Any, **options: Any) -> Any:
        if not (isinstance(model, keras.layers.Layer) and anchors_of(model)):
            return original(model, *args, **options)
        with anchors_as_marks():
            return extension(original, model, *args, **options)

    return extended


def _get_weights(original: Any, layer: Any) -> list[Any]:
    """A table is a matrix, as in Keras, or else a mark that holds on to its rows if it can."""
    marked = [anchor for anchor in anchors_of(layer) if anchor.rows.matrix_shape() is None]
    if (callback := callback_of(marked)) is not None:
        held = callback.hold(marked)
    else:
        small = [anchor.rows.table for anchor in marked if anchor.rows.is_easily_copied()]
        held = RowKeeper(include_rows=True).save(small, None), []
    weights: list[Any] = original(layer)
    for number, weight in enumerate(layer.weights):
        if not isinstance(weight, Anchor):
            continue
        if not any(weight is anchor for anchor in marked):
            weights[number] = weight.rows.matrix()
        else:
            weights[number] = weights[number].view(_HeldMark)
            weights[number].held = held
    return weights


def _set_weights(original: Any, layer: Any, weights: Sequence[Any]) -> None:
    own = layer.weights
    if len(own) == len(weights):
        pairs = list(zip(own, weights, strict=True))
        tables = [(weight.rows, given) for weight, given in pairs if isinstance(weight, Anchor)]
        held = [given.held[0] for _, given in tables if getattr(given, "held", None)]
        weights = [weight if isinstance(weight, Anchor) else given for weight, given in pairs]
        # Keras refuses weights of another shape, and then the tables must stay as they are.
        if all(a.shape == b.shape for a, b in zip(own, weights, strict=True)):
            Restoration(tables, list({id(each): each for each in held}.values())).apply()
    original(layer, weights)


def _save(original: Any, model: Any, filepath: Any, *args: Any, **options: Any) -> Any:
    anchors = anchors_of(model)
    for anchor in anchors:
        anchor.rows.buffer.copy.check()  # Before an older file is overwritten.
    callback = callback_of(anchors)
    if callback is None or not isinstance(filepath, str | os.PathLike):
        return original(model, filepath, *args, **options)
    if (name := os.fspath(filepath)).endswith((".h5", ".hdf5")) and not name.endswith("weights.h5"):
        raise embank.InvalidArgumentError(
            f"{name} would be in Keras's legacy format, which cannot keep track of rows: save to "
            "a .keras or a .weights.h5 file"
        )
    with writing(callback.save(anchors, filepath)):
        result = original(model, filepath, *args, **options)
    callback.keeper.prune()
    return result


def _load(
    original: Any, model: Any, filepath: Any, skip_mismatch: bool = False, **options: Any
) -> None:
    optimizer = getattr(model, "optimizer", None)
    variables = [*model.variables, *(() if optimizer is None else optimizer.variables)]
    # With these gone, no weights might be left that go with the rows that the tables have now.
    before = [(v, tf.identity(v.value)) for v in variables if not isinstance(v, Anchor)]
    try:
        with gathering() as restoration:
            original(model, filepath, skip_mismatch, **options)
        restoration.apply(only_warn=skip_mismatch)
    except Exception as error:
        for variable, value in before:
            variable.assign(value)
        if type(error) is ValueError and _ANCHOR_FOR_MATRIX.search(str(error)):
            raise embank.InvalidArgumentError(
                f"{filepath} holds a keras.layers.Embedding, in the legacy format or with its "
                "optimizer's state, which a table cannot take. Load it into the plain model, and "
                "then convert that. Or load a .keras or .weights.h5 file before compile"
            ) from error
        raise
