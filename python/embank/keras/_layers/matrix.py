"""`layer.embeddings`."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from embank._arrays import Floats
from embank.keras._host import Tensor
from embank.keras._weights.anchor import Anchor
from embank.keras._weights.restoring import restore


def _on_rows(operation: Callable[..., Tensor], is_reflected: bool = False) -> Callable[..., Tensor]:
    def method(matrix: "Matrix", *other: Any) -> Tensor:
        return operation(*other, matrix.value) if is_reflected else operation(matrix.value, *other)

    return method


class Matrix:
    """All rows of a table. Each use in an op pulls them, and its gradient trains them."""

    __array_priority__ = 100  # So that numpy leaves `array @ matrix` to TensorFlow.

    __add__, __radd__ = _on_rows(operator.add), _on_rows(operator.add, True)
    __sub__, __rsub__ = _on_rows(operator.sub), _on_rows(operator.sub, True)
    __mul__, __rmul__ = _on_rows(operator.mul), _on_rows(operator.mul, True)
    __truediv__, __rtruediv__ = _on_rows(operator.truediv), _on_rows(operator.truediv, True)
    __matmul__, __rmatmul__ = _on_rows(tf.matmul), _on_rows(tf.matmul, True)
    __pow__, __getitem__ = _on_rows(operator.pow), _on_rows(operator.getitem)
    __neg__, __abs__ = _on_rows(operator.neg), _on_rows(operator.abs)

    def __init__(self, anchor: Anchor, look_up: Callable[[Tensor], Tensor]) -> None:
        self._anchor, self._rows, self._look_up = anchor, anchor.rows, look_up
        self.dtype, self.ndim, self.name, self.path = "float32", 2, anchor.name, anchor.path

    @property
    def shape(self) -> Any:
        return tf.TensorShape(self._rows.require_matrix_shape())

    @property
    def trainable(self) -> bool:
        return bool(self._anchor.trainable)

    @trainable.setter
    def trainable(self, value: bool) -> None:
        self._anchor.trainable = value

    @property
    def value(self) -> Tensor:
        return self.__tf_tensor__()

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Tensor:
        shape = self.shape
        self._rows.buffer.is_tied = True
        matrix = self._look_up(tf.range(shape[0], dtype=tf.int64))
        return tf.ensure_shape(tf.cast(matrix, dtype or matrix.dtype), shape, name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.numpy(), dtype)

    def numpy(self) -> Floats:
        return self._rows.matrix()

    def assign(self, value: Any) -> None:
        if tf.inside_function():
            raise self._rows.error("its rows cannot be assigned in a graph. Use run_eagerly=True")
        self._rows.check_matrix(matrix := np.asarray(value, np.float32))
        restore([(self._rows, matrix)])

    def assign_add(self, value: Any) -> None:
        self.assign(self + value)

    def assign_sub(self, value: Any) -> None:
        self.assign(self - value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("regularizer", "constraint"):
            setattr(self._anchor, name, value)  # It refuses them.
        super().__setattr__(name, value)

    def _refuse_as_variable(self) -> NoReturn:
        raise self._rows.error(
            "layer.embeddings, or a weight that was taken from the model before convert, is not a "
            "variable. Take gradients for model.trainable_variables or layer.trainable_weights, "
            "and read those after convert"
        )

    # What a tape and an optimizer ask of a variable.
    _id = _unique_id = property(_refuse_as_variable)
