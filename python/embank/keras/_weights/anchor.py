"""The weight that stands for a table in a Keras model."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from embank._arrays import Floats
from embank.keras._host import Tensor
from embank.keras._training.gradients import ANCHOR_SIZE, NOT_BY_HAND, GradientBuffer
from embank.keras._weights.restoring import restore
from embank.keras._weights.rows import Rows

WITHOUT_REGULARIZER = "Use activity_regularizer, or the optimizer's weight_decay"

_BUFFER = "_embank_buffer"
_IN_CHECKPOINTS = "VARIABLE_VALUE"  # TensorFlow's key for the value of a variable.


class Anchor(keras.Variable):  # type: ignore[misc]
    """Its variable stays zero, and only takes gradients to the optimizer.

    Whoever saves its value gets the table's mark, and assigning a mark checks it.
    """

    def __init__(self, rows: Rows, name: str) -> None:
        super().__init__("zeros", (ANCHOR_SIZE,), "float32", autocast=False, name=name)
        self.rows = rows
        self.labelled_value()

    def labelled_value(self) -> Tensor:
        """Labels the variable, since an optimizer may be given that in place of this object."""
        if isinstance(value := self.value, tf.Variable):  # Not while Keras infers shapes.
            setattr(value, _BUFFER, self.rows.buffer)
        return value

    def numpy(self) -> Floats:
        return self.rows.mark()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.numpy(), dtype)

    def assign(self, value: Any) -> Any:
        if buffer_of(value) is not self.rows.buffer:
            # A tensor has been computed from the zeros, and says nothing about rows.
            if tf.is_tensor(value) and not isinstance(value, Anchor):
                raise self.rows.error(NOT_BY_HAND)
            restore([(self.rows, value)])
        self._direct_assign(tf.zeros(ANCHOR_SIZE))
        return value

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Tensor:
        """Zeros, as for `tf.zeros_like`. A loss that used them would leave the rows out."""

        def refuse(_: Tensor) -> Tensor:
            raise self.rows.error(
                "its weight in the model only stands for the rows, and cannot be part of a loss. "
                "Use activity_regularizer, the optimizer's weight_decay, or layer.embeddings"
            )

        zeros = tf.convert_to_tensor(self.value, dtype, name=name)
        return tf.custom_gradient(lambda zeros: (tf.identity(zeros), refuse))(zeros)

    def __pow__(self, exponent: Any) -> Tensor:
        return tf.convert_to_tensor(self) ** exponent

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("regularizer", "constraint") and value is not None:
            raise self.rows.error(f"a {name} cannot reach its rows. {WITHOUT_REGULARIZER}")
        super().__setattr__(name, value)

    def _serialize_to_tensors(self) -> dict[str, Tensor]:
        return {_IN_CHECKPOINTS: tf.constant(self.numpy())}

    def _restore_from_tensors(self, restored_tensors: dict[str, Tensor]) -> None:
        self.assign(restored_tensors[_IN_CHECKPOINTS].numpy())


def buffer_of(variable: Any) -> GradientBuffer | None:
    """None for anything but an anchor, or its variable."""
    if isinstance(variable, Anchor):
        return variable.rows.buffer
    return getattr(variable, _BUFFER, None)


def anchors_of(layer: Any) -> list[Anchor]:
    return [weight for weight in layer.weights if isinstance(weight, Anchor)]
