"""How row gradients, which have no variable, travel from a tape to an optimizer.

A layer has one small weight for each table: its anchor. The backward pass of a lookup leaves its
row gradients in a buffer, at the next free index, and gives the anchor a gradient that holds their
norm at that index and zeros elsewhere. Keras and the user may then sum, scale, clip or discard
anchor gradients like any others. What reaches the optimizer says which entries of the buffer to
push, and by what factor.
"""

import threading
import warnings
from typing import Any, NamedTuple

import numpy as np

import embank
from embank._arrays import Floats, Ids, Owner
from embank._known_tables import known_tables

ANCHOR_SIZE = 512
# Half of the indexes stay empty, so that a step with too many lookups is sure to be noticed.
MAX_ENTRIES = ANCHOR_SIZE // 2
# Gradients that were computed but not applied are dropped after this many steps.
MAX_AGE_IN_STEPS = 8
# A gradient of zeros gets this norm, so that it shows in the anchor and its rows are still updated.
_LEAST_NORM = np.float32(2.0**-60)

Pairs = list[tuple[Ids, Floats]]


class _Entry(NamedTuple):
    pairs: Pairs
    norm: np.float32
    version: int
    step: int


class GradientBuffer:
    """The row gradients that one layer has gathered for one table.

    `learning_rate` holds only while the table has `optimizer`, as when the layer was made.
    """

    def __init__(self, table: embank.Table, learning_rate: Any) -> None:
        self.table = table
        self.learning_rate = learning_rate
        self.optimizer = known_tables(table.store)[table.name].optimizer
        self._entries: dict[int, _Entry] = {}
        self._recorded = 0
        self._steps = 0
        self._lock = threading.Lock()

    def record(self, pairs: Pairs, version: int) -> Floats:
        """Keeps a copy of one backward pass, and gives the anchor's gradient for it."""
        pairs = [(ids.copy(), gradients.copy()) for ids, gradients in pairs]
        with np.errstate(over="ignore", invalid="ignore"):  # Loss scaling expects overflows.
            squares = np.float32(sum(np.vdot(gradients, gradients) for _, gradients in pairs))
        norm = np.maximum(np.sqrt(squares), _LEAST_NORM)
        with self._lock:
            index = self._recorded % ANCHOR_SIZE
            self._recorded += 1
            self._entries[index] = _Entry(pairs, norm, version, self._steps)
            self._entries.pop((index - MAX_ENTRIES) % ANCHOR_SIZE, None)
            neglected = self._steps == 0 and self._recorded == MAX_ENTRIES + 1
        if neglected:
            warnings.warn(
                f"table {self.table.name!r} is not being trained: none of its {MAX_ENTRIES} "
                "gradients reached a Keras optimizer. Apply them with one, or set trainable=False",
                RuntimeWarning,
                stacklevel=1,
            )
        gradient = np.zeros(ANCHOR_SIZE, np.float32)
        gradient[index] = norm
        return gradient

    def take(self, gradient: Floats) -> tuple[Pairs, list[int]]:
        """The row gradients that an anchor's gradient stands for, and their pulls' versions."""
        with self._lock:
            named = {int(p): self._entries.pop(int(p), None) for p in np.flatnonzero(gradient)}
            self._steps += 1
            oldest = self._steps - MAX_AGE_IN_STEPS
            self._entries = {p: e for p, e in self._entries.items() if e.step >= oldest}
        owner = Owner(self.table.name)
        if not np.isfinite(gradient).all():
            raise owner.error("the gradients hold a NaN or an infinity, so nothing was pushed")
        pairs: Pairs = []
        versions = []
        for index, entry in named.items():
            if entry is None:
                raise owner.error(
                    "these gradients are gone, so nothing was pushed. A step can apply up to "
                    f"{MAX_ENTRIES} calls of a layer, once, within {MAX_AGE_IN_STEPS} steps, "
                    "and their gradients may only be summed and scaled"
                )
            factor = gradient[index] / entry.norm
            for ids, rows in entry.pairs:
                pairs.append((ids, rows if factor == 1 else np.multiply(rows, factor, out=rows)))
            versions.append(entry.version)
        return pairs, versions
