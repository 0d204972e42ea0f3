"""A table of a checkpoint, as an export reads it."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np

from embank import _native, _sources
from embank._arrays import Floats, Ids
from embank._batches import Rows
from embank._checkpoint import Checkpoint
from embank.formats._dtypes import EXACT, fits
from embank.formats._exporting._ahead import made_ahead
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
        doubtful = {part: dtype for part, dtype in dtypes.items() if dtype not in EXACT}
        for page in itertools.chain.from_iterable(self.batches(doubtful, advance)):
            low, high = int(page.ids.min()), int(page.ids.max())
            self.low = min(self.low, low) if self.count else low
            self.high = max(self.high, high) if self.count else high
            self.count += len(page)
            for part, values in parts_of(page).items():
                if part in doubtful and not fits(values, doubtful[part]):
                    self.inexact.add(part)
                    del doubtful[part]

    def batches(self, parts: Collection[str], advance: Advance) -> Iterator[list[Rows]]:
        """Yields pages that are not empty, a few MiB at a time, while it reads the next.

        Their rows and slots may be left unread if `parts` does not name them.
        """
        wanted = _native.Parts.rows if parts else _native.Parts.ids
        if set(parts) - {ROWS}:
            wanted = _native.Parts.rows_and_slots
        for batch in made_ahead(self._batches(wanted)):
            advance(sum(map(len, batch)) * self.row_bytes)
            yield batch

    def _batches(self, parts: _native.Parts) -> Iterator[list[Rows]]:
        scanner = _native.scan_parts(self._checkpoint._open(), self.name, parts)
        batch: list[Rows] = []
        size = 0
        for found in iter(scanner.next, None):
            batch.append(page := _with_zeros(Rows(*found), self._stored_zeros))
            size += page.ids.nbytes + sum(array.nbytes for array in parts_of(page).values())
            if size >= 2 * BLOCK_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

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
