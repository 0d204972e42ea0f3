"""A table's rows in the two forms that stand among a model's weights: a matrix, or a mark."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import embank
from embank._arrays import Floats, Owner
from embank._layer_tables import Source
from embank._marks import MARK_BYTES, marks_of
from embank._trainer_rows.carrying import check_can_carry
from embank.keras._training.gradients import ANCHOR_SIZE, NOT_BY_HAND, GradientBuffer

MAX_MATRIX_NUMBERS = 1 << 28  # 1 GiB of float32.
MAX_COPIED_NUMBERS = 1 << 24  # Of the stored rows that `get_weights` copies without being asked.
_PART_NUMBERS = 1 << 20


@dataclass(eq=False)
class Rows:
    """One table of one layer."""

    source: Source
    buffer: GradientBuffer
    is_renumbered: bool  # It has no name of its own, and its number is not its place in the layer.
    callback: Any = None  # The `Checkpoints` that has last served its model.

    @property
    def table(self) -> embank.Table:
        return self.buffer.table

    def error(self, cause: str) -> embank.Error:
        return Owner(self.table.name).error(cause)

    def matrix_shape(self) -> tuple[int, int] | None:
        """None for a table that is too large to be read as a matrix."""
        spec = self.table.spec
        if spec.vocabulary_size is None or spec.vocabulary_size * spec.dim > MAX_MATRIX_NUMBERS:
            return None
        return spec.vocabulary_size, spec.dim

    def require_matrix_shape(self) -> tuple[int, int]:
        if (shape := self.matrix_shape()) is None:
            raise self.error(
                f"only a table with a vocabulary_size and up to {MAX_MATRIX_NUMBERS:,} numbers can "
                "be used as a matrix. Call the layer, or read rows with layer.table.pull(ids)"
            )
        return shape

    def is_easily_copied(self) -> bool:
        try:
            check_can_carry(self.table)
        except embank.InvalidArgumentError:
            return False
        is_live = isinstance(self.source, embank.Store)
        return is_live and len(self.table) * self.table.dim <= MAX_COPIED_NUMBERS

    def matrix(self) -> Floats:
        self.buffer.copy.check()
        return self.table.pull(np.arange(self.require_matrix_shape()[0]))

    def check_matrix(self, matrix: Floats) -> None:
        spec = self.table.spec
        shape = (spec.vocabulary_size or len(matrix), spec.dim)
        if matrix.shape != shape:
            raise self.error(f"its weights must have the shape {shape}, not {matrix.shape}")
        if not np.isfinite(matrix).all():
            raise self.error("its weights cannot take a NaN or an infinity")
        if isinstance(self.source, embank.Checkpoint) and not np.array_equal(
            matrix, self.table.pull(np.arange(len(matrix)))
        ):
            raise self.error("its rows are in a checkpoint, and cannot be changed")

    def assign_matrix(self, matrix: Floats) -> None:
        """Sets the rows that differ. As in Keras, the optimizer's state for them stays."""
        count = max(_PART_NUMBERS // matrix.shape[1], 1)
        for start in range(0, len(matrix), count):
            part = matrix[start : start + count]
            ids = np.arange(start, start + len(part))
            if len(changed := ids[(part != self.table.pull(ids)).any(axis=1)]):
                self.table.assign(changed, matrix[changed], self.table.retrieve(changed).slots)

    def mark(self) -> Floats:
        """In the shape of an anchor: a 1, and then a number for each byte of the table's mark."""
        self.buffer.copy.check()
        values = np.zeros(ANCHOR_SIZE, np.float32)
        values[: 1 + MARK_BYTES] = [1, *marks_of(self.source, [self.table.name])[self.table.name]]
        return values

    def read_mark(self, values: Floats) -> bytes | None:
        """Gives None for zeros, which is what weights from before tables had marks hold."""
        if values.shape != (ANCHOR_SIZE,):
            raise self.error(f"weights of the shape {values.shape} are not those of a table")
        if not values.any():
            return None
        numbers = np.rint(values[1 : 1 + MARK_BYTES])
        is_mark = abs(values[0] - 1) < 1e-3 and not values[1 + MARK_BYTES :].any()
        if not (is_mark and ((numbers >= 0) & (numbers < 256)).all()):
            raise self.error(NOT_BY_HAND)
        return numbers.astype(np.uint8).tobytes()
