"""A table of a checkpoint, as an export reads it."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np

from embank import _sources
from embank._arrays import Floats, Ids
from embank._batches import Rows
from embank._checkpoint import Checkpoint
from embank.formats._dtypes import fits
from embank.formats._report import Advance
from embank.formats._slots import slot_widths
from embank.formats._tensors import BLOCK_BYTES

ROWS = "rows"  # Names the rows themselves, among the slots.


class StoredTable:
    """`survey` scans it once, and sets the `count` of its ids, the `low`est and the `high`est.

    The rows of its layers' `paddings` are zeros, as those layers read them. A stored one stays
    if another layer reads it as it is.
    """

    def __init__(self, checkpoint: Checkpoint, name: str, paddings: Collection[int | None]) -> None:
        table = checkpoint.table(name)
        self.name, self.spec, self.steps = name, table.spec, table.steps
        self.slots = slot_widths(self.spec.optimizer, self.spec.dim)
        self.row_bytes = 4 * (self.spec.dim + sum(self.slots.values()))
        self.count, self.low, self.high = 0, 0, -1
        self.inexact: set[str] = set()
        self._checkpoint = checkpoint
        self._unstored_zeros = [each for each in paddings if each is not None]
        self._stored_zeros = self._unstored_zeros if len(paddings) == 1 else []

    def survey(self, dtypes: Mapping[str, str], advance: Advance) -> None:
        """Also finds which of the rows and slots are `inexact` in the `dtypes` given for them."""
        for page in self.pages(advance):
            low, high = int(page.ids.min()), int(page.ids.max())
            self.low = min(self.low, low) if self.count else low
            self.high = max(self.high, high) if self.count else high
            self.count += len(page)
            for part, values in parts_of(page).items():
                if part in dtypes and part not in self.inexact and not fits(values, dtypes[part]):
                    self.inexact.add(part)

    def pages(self, advance: Advance) -> Iterator[Rows]:
        """Yields pages that are not empty. Each scan opens its own view, to free its memory."""
        with Checkpoint(self._checkpoint) as view:
            waiting: list[Rows] = []
            count = 0
            for page in filter(len, view.table(self.name).scan()):
                waiting.append(_with_zeros(page, self._stored_zeros))
                count += len(page)
                advance(len(page) * self.row_bytes)
                if count * (8 + self.row_bytes) >= 2 * BLOCK_BYTES:
                    merged, waiting, count = _merged(waiting), [], 0
                    yield merged
            if waiting:
                yield _merged(waiting)

    @contextlib.contextmanager
    def initial_rows(self, height: int) -> Iterator[Callable[[Ids], Rows]]:
        """Gives a function for the initial rows of the ids below `height` that are not stored."""
        if self.count == height and (self.low, self.high) == (0, height - 1):
            yield self._checkpoint.table(self.name).retrieve
            return
        # An empty table of the same spec answers, as the checkpoint would first index all its ids.
        names = ("optimizer", "initializer", "seed", "dtype")
        options = {name: getattr(self.spec, name) for name in names}
        with _sources.open(shards=1) as store:
            empty = store.create_table(self.name, self.spec.dim, device="cpu", **options)
            yield lambda ids: _with_zeros(empty.retrieve(ids), self._unstored_zeros)


def parts_of(page: Rows) -> dict[str, Floats]:
    return {ROWS: page.rows, **page.slots}


def _with_zeros(page: Rows, ids: list[int]) -> Rows:
    if ids:
        page.rows[np.isin(page.ids, ids)] = 0
    return page


def _merged(pages: list[Rows]) -> Rows:
    if len(pages) == 1:
        return pages[0]
    return Rows(
        np.concatenate([page.ids for page in pages]),
        np.concatenate([page.rows for page in pages]),
        {slot: np.concatenate([page.slots[slot] for page in pages]) for slot in pages[0].slots},
    )
