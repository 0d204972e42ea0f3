"""Copies a table into arrays, for a trainer's checkpoint to carry, and back into a store."""

import json
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from embank._drafts import Draft
from embank._table import Table
from embank.errors import InvalidArgumentError

Arrays: TypeAlias = Mapping[str, NDArray[Any]]

_BYTES_PER_ASSIGN = 4 << 20


def check_can_carry(table: Table) -> None:
    """Only a store's own checkpoint has the ages and counts by which rows come and go."""
    spec = table.spec
    if spec.admit_after > 1 or spec.ttl_steps is not None or spec.max_rows is not None:
        raise InvalidArgumentError(
            f"table {table.name!r}: a trainer's checkpoint cannot carry a table with admit_after, "
            "ttl_steps or max_rows. Give the store a directory, as in embank.open(path) or "
            "embank serve --data, and leave include_rows off"
        )


def copy_out(table: Table, prefix: str) -> dict[str, NDArray[Any]]:
    pages = list(table.scan()) or [table.retrieve(np.empty(0, np.int64))]
    arrays: dict[str, NDArray[Any]] = {
        f"{prefix}ids": np.concatenate([page.ids for page in pages]),
        f"{prefix}rows": np.concatenate([page.rows for page in pages]),
    }
    for slot in pages[0].slots:
        arrays[f"{prefix}slots/{slot}"] = np.concatenate([page.slots[slot] for page in pages])
    return arrays


def copy_in(draft: Draft, arrays: Arrays, prefix: str, steps: int) -> None:
    ids, rows, of_slots = arrays[f"{prefix}ids"], arrays[f"{prefix}rows"], f"{prefix}slots/"
    slots = {key.removeprefix(of_slots): arrays[key] for key in arrays if key.startswith(of_slots)}
    count = max(1, _BYTES_PER_ASSIGN // (4 * rows.shape[1] * (1 + len(slots)) + 8))
    for start in range(0, len(ids), count):
        part = slice(start, start + count)
        draft.assign(ids[part], rows[part], {slot: each[part] for slot, each in slots.items()})
    if steps:
        draft.assign(ids[:0], rows[:0], steps=steps)


def portable_spec(table: Table) -> dict[str, Any]:
    """The spec without the table's layout, which may differ in the store that it comes back to."""
    spec = json.loads(table._client().spec(table.name))
    return {key: value for key, value in spec.items() if key not in ("shards", "device")}
