"""What a client already knows of its tables, so that layers can follow an alter at no cost.

A client learns of another client's alter from its next pull or push of that table.
"""

import json
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

from embank import _native
from embank._base_store import BaseStore
from embank._job import Job
from embank._optimizers import Hyperparameters as Hyperparameters
from embank._optimizers import Optimizer
from embank._options import to_json
from embank._spec import TableSpec, spec_from
from embank._stated_options import agrees


class Rate(NamedTuple):
    """A step's lr, with the hyperparameters that replace the stored ones for that step."""

    lr: float
    hyperparameters: Hyperparameters


class KnownTable(NamedTuple):
    spec: TableSpec
    lr: float  # What a push that names none would use.
    optimizer: str  # The spec's as JSON, which can be saved beside a rate that was meant for it.
    is_original: bool  # It has never been altered, renamed or replaced.
    # Whether it takes its framework's optimizer, since neither it nor this job states one.
    follows_trainer: bool

    def takes_rate_for(self, optimizer: str | None) -> bool:
        """Whether a rate that was chosen for `optimizer` still holds: the kind and lr are the same.

        Older files do not record the optimizer. Their rates hold if the table was never changed.
        """
        if optimizer is None:
            return self.is_original
        if optimizer == self.optimizer:
            return True
        then, now = json.loads(optimizer), self.spec.optimizer
        return bool((then["kind"], then["lr"]) == (now.kind, now.lr))


class KnownTables:
    """`known_tables` gives the same object for as long as its client learns nothing new."""

    def __init__(self, client: _native.Client, job: Job) -> None:
        self.revision = client.tables_revision()
        self._client, self._job = client, job
        self._tables: dict[str, KnownTable] = {}

    def get(self, name: str) -> KnownTable | None:
        """Never asks the store."""
        if name not in self._tables and (known := self._client.known_table(name)) is not None:
            text, lr, is_successor = known
            spec = spec_from(name, text)
            optimizer, own = to_json(spec.optimizer), self._job.own_optimizers.get(name)
            follows = spec.follows_trainer and not (own and agrees(own, json.loads(optimizer)))
            self._tables[name] = KnownTable(spec, lr, optimizer, not is_successor, follows)
        return self._tables.get(name)

    def __getitem__(self, name: str) -> KnownTable:
        """Asks the store about a table that the client has not met."""
        while (known := self._tables.get(name) or self.get(name)) is None:
            self._client.spec(name)
        return known


_BY_STORE: weakref.WeakKeyDictionary[BaseStore, KnownTables] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_BY_STORE.clear)  # A child has clients of its own.


def known_tables(store: BaseStore) -> KnownTables:
    known = _BY_STORE.get(store)
    if known is None or known.revision != known._client.tables_revision():
        known = _BY_STORE[store] = KnownTables(store._handle.client(), store._handle.job)
    return known


def note_stated_optimizer(store: BaseStore, name: str) -> None:
    """After a `create_table` with an optimizer, which leaves a table that has a trainer following.

    For this job's own steps, the optimizer is then stated all the same.
    """
    job = store._handle.job
    if known_tables(store)[name].spec.follows_trainer:
        job.own_optimizers[name] = job.stated[name]["optimizer"]
        _BY_STORE.pop(store, None)


def adopt_optimizer(
    store: BaseStore, name: str, optimizer: Optimizer, restart: bool = False
) -> None:
    """Gives a table that follows its trainer an optimizer that serves for this one.

    The stored one serves whatever its lr and `Hyperparameters`, so each push must bring its own as
    a `Rate`. Slots and steps start afresh with another kind of optimizer, or with `restart`. That
    raises ConflictError while another job trains the table. All ranks may make the same call.
    """
    client = store._handle.client()
    store._handle.job.introduce(client)  # The process group may have been made since `connect`.
    client.alter(name, to_json({"adopt": optimizer, "restart": restart}))


def push_at_current_rates(
    store: BaseStore,
    updates: Mapping[str, Any],
    base_versions: Mapping[str, int],
    rates: Callable[[KnownTables], Mapping[str, float | Rate]],
    round: tuple[int, int, int] | None = None,
) -> int:
    """Pushes at the `rates` for the tables as they are. It asks again if one was just altered."""
    while True:
        known = known_tables(store)
        try:
            lrs, hyperparameters = _split(rates(known))
            version = store._push(
                updates, None, base_versions, lrs, True, known.revision, round, hyperparameters
            )
            return cast(int, version)
        except _native.TablesChanged:
            continue


def _split(
    rates: Mapping[str, float | Rate],
) -> tuple[dict[str, float], dict[str, Hyperparameters]]:
    lrs, hyperparameters = {}, {}
    for name, rate in rates.items():
        if isinstance(rate, Rate):
            lrs[name], hyperparameters[name] = rate
        else:
            lrs[name] = rate
    return lrs, hyperparameters
