"""Gives a layer its table."""

from typing import Any

import embank
from embank.torch._copy_claims import tables_once_whole


def open_table(
    store: embank.Store, name: str, dim: int, combiner: str, options: dict[str, Any]
) -> embank.Table:
    """Creates the table if need be. `combiner` is for a table that has none yet."""
    # Every lookup names its own mode, so layers that pool differently can share a table.
    if name in tables_once_whole(store, name):
        spec = store.table(name).spec
        if not spec.imported:
            combiner = spec.combiner
    return store.create_table(name, dim, **{"combiner": combiner, **options})
