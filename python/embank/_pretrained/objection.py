"""A refusal that waits, since a model that does not go with its table may yet load a state."""

from embank._layer_tables import Source
from embank._marks import marks_of
from embank.errors import ConflictError


class Objection:
    """It concerns the rows that the table has now, and lapses once something replaces them."""

    def __init__(self, source: Source, table: str, error: str, *, allows_reading: bool) -> None:
        self.allows_reading = allows_reading
        self._source, self._table, self._error = source, table, error
        self._mark = self._current_mark()

    def raise_unless_lapsed(self) -> None:
        if self._current_mark() == self._mark:
            raise ConflictError(self._error)

    def _current_mark(self) -> bytes:
        return marks_of(self._source, [self._table])[self._table]
