"""How the layers of every framework get their tables."""

from typing import Any

from embank._store import Store
from embank._table import Table


def open_table(store: Store, name: str, dim: int, combiner: str, options: dict[str, Any]) -> Table:
    """A layer's table, created if need be. `combiner` is for a table that has none yet."""
    # Every lookup names its own mode, so layers that pool differently can share a table.
    if name in store.tables() and not (spec := store.table(name).spec).imported:
        combiner = spec.combiner
    return store.create_table(name, dim, **{"combiner": combiner, **options})
