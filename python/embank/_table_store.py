"""The calls that give a `Table`, which a store and a checkpoint view have in common."""

from typing import Any

from embank._base_store import BaseStore
from embank._initializers import Initializer
from embank._known_tables import note_stated_optimizer
from embank._optimizers import Optimizer
from embank._spec import spec_json
from embank._table import Table, open_table


class TableStore(BaseStore):
    """Over a follower or a checkpoint, `create_table` only finds a table and compares its spec."""

    def create_table(
        self,
        name: str,
        dim: int,
        *,
        optimizer: Optimizer | str | None = None,
        initializer: Initializer | str | float | None = None,
        seed: int | None = None,
        dtype: Any = None,
        combiner: str | None = None,
        vocabulary_size: int | None = None,
        shards: int | None = None,
        device: str | None = None,
        admit_after: int | None = None,
        max_pending: int | None = None,
        ttl_steps: int | None = None,
        max_rows: int | None = None,
    ) -> Table:
        """Creates a table, or returns the one that has this name and takes no version.

        A new table has by default SGD(lr=0.01), float32 rows and the combiner "mean". With a table
        that exists, only the options that are given are compared. Another initializer or seed
        gives a warning, and the stored ones stay. Another lr is used for this client's pushes.
        `shards` and `device` are not compared. Any other difference is an error: see `Table.alter`.

        An id gets a row once it has been pushed `admit_after` times (default 1), and up to
        `max_pending` ids (default 1,048,576) are counted meanwhile. A row goes when `ttl_steps`
        steps have not touched it, or when it is the oldest beyond `max_rows`.

        An imported table takes the options that are given, and keeps its rows, slots and steps.
        """
        spec = spec_json(
            name,
            dim,
            optimizer=optimizer,
            initializer=initializer,
            seed=seed,
            dtype=dtype,
            combiner=combiner,
            vocabulary_size=vocabulary_size,
            shards=shards,
            device=device,
            admit_after=admit_after,
            max_pending=max_pending,
            ttl_steps=ttl_steps,
            max_rows=max_rows,
        )
        self._handle.create_table(name, spec)
        if optimizer is not None:
            note_stated_optimizer(self, name)
        return Table(self, name)

    def table(self, name: str) -> Table:
        return open_table(self, name)
