"""The weight that stands for a table in a Keras model."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from embank._arrays import Floats
from embank.keras._host import Tensor
from embank.keras._training.gradients import (
    ANCHOR_SIZE,
    ANCHOR_VALUE,
    NOT_BY_HAND,
    GradientBuffer,
    is_changed_by_hand,
)
from embank.keras._weights.restoring import restore
from embank.keras._weights.rows import Rows

WITHOUT_REGULARIZER = "Use activity_regularizer, or the optimizer's weight_decay"

_BUFFER = "_embank_buffer"
_IN_CHECKPOINTS = "VARIABLE_VALUE"  # TensorFlow's key for the value of a variable.

_as_marks = contextvars.ContextVar("as_marks", default=False)


class Anchor(keras.Variable):  # type: ignore[misc]
    """Its variable only takes gradients to the optimizer.

    As an array it is the table's matrix, or else its mark, and either can be assigned to it.
    """

    def __init__(self, rows: Rows, name: str) -> None:
        start = keras.initializers.Constant(ANCHOR_VALUE)
        super().__init__(start, (ANCHOR_SIZE,), "float32", autocast=False, name=name)
        self.rows = rows
        self.labelled_value()

    def labelled_value(self) -> Tensor:
        """Labels the variable, since an optimizer may be given that in place of this object."""
        if isinstance(value := self.value, tf.Variable):  # Not while Keras infers shapes.
            setattr(value, _BUFFER, self.rows.buffer)
        return value

    def numpy(self) -> Floats:
        if is_changed_by_hand(self.value.numpy()):
            raise self.rows.error(NOT_BY_HAND)
        is_matrix = self.rows.matrix_shape() is not None and not _as_marks.get()
        return self.rows.matrix() if is_matrix else self.rows.mark()

    def __getitem__(self, index: Any) -> Tensor:
        return tf.convert_to_tensor(self.rows.matrix())[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.numpy(), dtype)

    def assign(self, value: Any) -> Any:
        if buffer_of(value) is not self.rows.buffer:
            if not _says_something_of_rows(value):
                raise self.rows.error(NOT_BY_HAND)
            restore([(self.rows, value)])
        self._direct_assign(tf.fill([ANCHOR_SIZE], ANCHOR_VALUE))
        return value

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Tensor:
        """The variable, as for `tf.zeros_like`. A loss that used it would leave the rows out."""

        def refuse(_: Tensor) -> Tensor:
            raise self.rows.error(
                "its weight in the model only stands for the rows, and cannot be part of a loss. "
                "Use activity_regularizer, the optimizer's weight_decay, or layer.embeddings"
            )

        value = tf.convert_to_tensor(self.value, dtype, name=name)
        return tf.custom_gradient(lambda value: (tf.identity(value), refuse))(value)

    def __pow__(self, exponent: Any) -> Tensor:
        return tf.convert_to_tensor(self) ** exponent

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("regularizer", "constraint") and value is not None:
            raise self.rows.error(f"a {name} cannot reach its rows. {WITHOUT_REGULARIZER}")
        super().__setattr__(name, value)

    def _serialize_to_tensors(self) -> dict[str, Tensor]:
        return {_IN_CHECKPOINTS: tf.constant(self.rows.mark())}

    def _restore_from_tensors(self, restored_tensors: dict[str, Tensor]) -> None:
        restore([(self.rows, restored_tensors[_IN_CHECKPOINTS].numpy())])


@contextlib.contextmanager
def anchors_as_marks() -> Iterator[None]:
    """For Keras's code that saves or loads a weight as an array of the weight's own shape."""
    token = _as_marks.set(True)
    try:
        yield
    finally:
        _as_marks.reset(token)


def _says_something_of_rows(value: Any) -> bool:
    """A matrix or a mark does, but not what was made from an anchor's variable or its shape."""
    if isinstance(value, Anchor) or _as_marks.get():
        return True
    if tf.is_tensor(value):
        return bool(len(value.shape) == 2 and tf.executing_eagerly())
    return bool(np.ndim(value) == 2 or np.any(value))


def buffer_of(variable: Any) -> GradientBuffer | None:
    """None for anything but an anchor, or its variable."""
    if isinstance(variable, Anchor):
        return variable.rows.buffer
    return getattr(variable, _BUFFER, None)


def anchors_of(layer: Any) -> list[Anchor]:
    return [weight for weight in layer.weights if isinstance(weight, Anchor)]
