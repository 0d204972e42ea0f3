"""Copies tables from a checkpoint into a running store."""

import contextlib
import json
from collections.abc import Iterable

import numpy as np

from embank._arrays import Owner, as_names
from embank._base_store import BaseStore
from embank._checkpoint import Checkpoint
from embank._table import Table
from embank.errors import Error, OutOfCapacityError


def load_tables(
    store: BaseStore, checkpoint: Checkpoint, names: str | Iterable[str] | None
) -> None:
    chosen = checkpoint.tables() if names is None else dict.fromkeys(as_names(names, "tables"))
    sources = [checkpoint.table(name) for name in chosen]
    present = store.tables()
    # Whatever can be refused is refused before the first change.
    for source in sources:
        if source.name in present:
            _check_compatible(Table(store, source.name), source)
    checkpoint.verify()
    for source in sources:
        _check_finite(source)
    created: list[str] = []
    try:
        for source in sources:
            if source.name not in present:
                _create(store, source)
                created.append(source.name)
            target, steps = Table(store, source.name), source.steps
            for page in source.scan():
                target.assign(page.ids, page.rows, page.slots, steps)
            if len(source) == 0:
                target.assign([], [], steps=steps)
    except OutOfCapacityError:
        # A partly copied table could be mistaken for a whole one. A full disk may refuse the drop.
        with contextlib.suppress(Error):
            for name in created:
                store.drop_table(name)
        raise


def _create(store: BaseStore, source: Table, lr: float | None = None) -> None:
    """The store chooses shards and device itself: the checkpoint may come from another machine."""
    spec = json.loads(source._client().spec(source.name))
    spec.update(shards=None, device="auto")
    if lr is not None:
        spec["optimizer"]["lr"] = lr
    store._handle.create_table(source.name, json.dumps(spec))


def _check_compatible(table: Table, source: Table) -> None:
    """Compares the specs by creating the table again. With the same lr, that changes nothing."""
    if table.spec.imported and not source.spec.imported:
        raise Owner(table.name).error("it was imported: call create_table before loading into it")
    _create(table.store, source, None if source.spec.imported else table.lr)


def _check_finite(table: Table) -> None:
    """Training can overflow a row or a slot, which `assign` would refuse halfway."""
    for page in table.scan():
        for values in (page.rows, *page.slots.values()):
            if not np.isfinite(values).all():
                id_ = page.ids[np.isfinite(values).all(axis=1).argmin()]
                raise Owner(table.name).error(
                    f"id {id_} holds a NaN or an infinity, which can be restored but not loaded"
                )
