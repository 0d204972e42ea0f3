"""`layer.embeddings`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from embank._arrays import Floats
from embank.keras._host import Tensor
from embank.keras._weights.restoring import restore
from embank.keras._weights.rows import Rows


class Matrix:
    """All rows of a table. Each use in an op pulls them, and its gradient trains them."""

    def __init__(self, rows: Rows, look_up: Callable[[Tensor], Tensor]) -> None:
        self._rows, self._look_up = rows, look_up
        self.shape = tf.TensorShape(rows.require_matrix_shape())
        self.dtype, self.ndim = "float32", 2

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Tensor:
        self._rows.buffer.is_tied = True
        matrix = self._look_up(tf.range(self.shape[0], dtype=tf.int64))
        return tf.ensure_shape(tf.cast(matrix, dtype or matrix.dtype), self.shape, name)

    def __getitem__(self, index: Any) -> Tensor:
        return tf.convert_to_tensor(self)[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.numpy(), dtype)

    def numpy(self) -> Floats:
        return self._rows.matrix()

    def assign(self, value: Any) -> None:
        self._rows.check_matrix(matrix := np.asarray(value, np.float32))
        restore([(self._rows, matrix)])

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("trainable", "regularizer", "constraint"):
            raise self._rows.error(f"layer.embeddings takes no {name}: set that of the layer")
        super().__setattr__(name, value)
