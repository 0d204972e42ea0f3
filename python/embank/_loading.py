"""Copies tables from a checkpoint into a running store."""

import contextlib
import json
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from embank._arrays import Owner, as_name
from embank._checkpoint import Checkpoint
from embank._table import Table
from embank.errors import Error, InvalidArgumentError, OutOfCapacityError

if TYPE_CHECKING:
    from embank._store import Store


def load_tables(store: "Store", checkpoint: Checkpoint, names: str | Iterable[str] | None) -> None:
    sources = [checkpoint.table(name) for name in _chosen(checkpoint, names)]
    present = store.tables()
    # Whatever can be refused is refused before the first change.
    for source in sources:
        if source.name in present:
            _check_fits(store.table(source.name), source)
    checkpoint.verify()
    for source in sources:
        _check_finite(source)
    created: list[str] = []
    try:
        for source in sources:
            if source.name not in present:
                created.append(_create(store, source).name)
            _copy(source, store.table(source.name))
    except OutOfCapacityError:
        # Half a table could pass for a whole one. A full disk may refuse this too.
        with contextlib.suppress(Error):
            for name in created:
                store.drop_table(name)
        raise


def _chosen(checkpoint: Checkpoint, names: str | Iterable[str] | None) -> list[str]:
    if names is None:
        return checkpoint.tables()
    if isinstance(names, str):
        return [names]
    if not isinstance(names, Iterable) or isinstance(names, Mapping):
        raise InvalidArgumentError(f"tables must be a list of names, not {names!r}")
    return list(dict.fromkeys(as_name(name) for name in names))


def _create(store: "Store", source: Table, lr: float | None = None) -> Table:
    """The layout is the store's affair: the checkpoint may come from a machine with GPUs."""
    spec = json.loads(source._client().spec(source.name))
    spec.update(shards=None, device="auto")
    if lr is not None:
        spec["optimizer"]["lr"] = lr
    return store._create_table(source.name, json.dumps(spec))


def _check_fits(table: Table, source: Table) -> None:
    """Creating a table that exists compares the specs. With its own lr, it changes nothing."""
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


def _copy(source: Table, target: Table) -> None:
    steps = source.steps
    for page in source.scan():
        target.assign(page.ids, page.rows, page.slots, steps)
    if len(source) == 0:
        target.assign([], [], steps=steps)
