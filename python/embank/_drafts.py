"""Tables that are filled out of sight, and then get their names in one change."""

from collections.abc import Iterable, Mapping
from typing import Literal, TypeAlias

from embank import _native
from embank._arrays import ArrayLike, as_name
from embank._base_store import BaseStore
from embank._table import as_assignment

# What `publish` does if a table has the draft's name: it keeps the table and drops the draft,
# replaces the table, or writes the draft's rows over the table's and leaves its other rows.
IfTaken: TypeAlias = Literal["keep", "replace", "merge"]


class Draft:
    """A table that no read sees. Leaving its `with` block drops it, unless it was published.

    So does the garbage collector, and the store if this client dies. It does not survive a fork.
    """

    def __init__(self, name: str, native: _native.Draft, provenance: str) -> None:
        self.name = name
        self.provenance = provenance
        self.mark = b""  # For a copy of a whole table, set it to that table's before `publish`.
        self.id = native.id
        self._native = native

    def assign(
        self,
        ids: ArrayLike,
        rows: ArrayLike,
        slots: Mapping[str, ArrayLike] | None = None,
        steps: int | None = None,
    ) -> int:
        """As `Table.assign`."""
        return self._native.assign(*as_assignment(self.name, ids, rows, slots, steps))

    def __enter__(self) -> "Draft":
        return self

    def __exit__(self, *_: object) -> None:
        self._native.drop()


def create_draft(store: BaseStore, name: str, spec: str, provenance: str = "") -> Draft:
    """`spec` is JSON, as from `spec_json`. The name need not be free.

    `provenance` says in up to 1,024 bytes where the rows come from. The table keeps it for good.
    """
    return Draft(name, store._handle.client().create_draft(as_name(name), spec), provenance)


def publish(store: BaseStore, drafts: Iterable[tuple[Draft, IfTaken]]) -> int:
    """Gives all the drafts their names, or none of them. Gives the version."""
    natives = [
        (draft._native, if_taken, int.from_bytes(draft.mark, "big"), draft.provenance)
        for draft, if_taken in drafts
    ]
    return store._handle.client().publish(natives)
