"""The layer of a store that tables and checkpoint views are built on."""

import json
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from itertools import islice
from numbers import Integral
from typing import Any, Literal, overload

from embank import _native
from embank._arrays import ArrayLike, Floats, as_count, as_name, as_number, require_mapping
from embank._batches import DenseParameters, Feature, Pulled, as_feature, has_ids_on_gpu
from embank._gpu_calls import pull_to_gpus
from embank._handle import Handle
from embank._optimizers import Hyperparameters, Optimizer
from embank._options import to_json
from embank._pushes import as_gradients, as_tensors, per_table

_Versions = int | Mapping[str, int] | Mapping[str | None, int] | None
_Rates = float | Mapping[str, float] | Mapping[str | None, float] | None


def _version_or_zero(version: int | None, what: str) -> int:
    return 0 if version is None else as_count(version, what)


def _pull_to_host(
    client: _native.Client, requests: list[tuple[str, Any]], min_version: int
) -> tuple[Iterator[ArrayLike], int, int]:
    features, shapes = [], []
    for table, ids in requests:
        feature, shape = as_feature(table, ids)
        features.append((feature, None))
        shapes.append(shape)
    matrices, version, newest = client.pull(features, min_version, ())
    return map(_in_shape, matrices, shapes), version, newest


def _in_shape(matrix: ArrayLike, rows: tuple[int, ...]) -> ArrayLike:
    return matrix if len(rows) == 1 else matrix.reshape((*rows, matrix.shape[1]))


class BaseStore:
    """The calls of `Store` that neither take nor give a `Table` or a checkpoint.

    `Table` and `Checkpoint` forward to one of these, and `Store` adds the calls that make them.
    """

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    def __deepcopy__(self, memo: dict[int, Any]) -> "BaseStore":
        """A copy of a model or of a table uses the same store."""
        return self

    def tables(self) -> list[str]:
        """The names of the tables, oldest first."""
        return self._handle.client().tables()

    def drop_table(self, name: str) -> int:
        version = self._handle.client().drop_table(as_name(name))
        self._handle.job.own_optimizers.pop(name, None)
        self._handle.copy_own_lrs()
        return version

    def rename_table(self, old: str, new: str) -> int:
        """Keeps rows, slots, steps and initial rows, and gives the version. `new` must be free.

        A `Table` stands for a name, so get a new one with `table(new)`.
        """
        version = self._handle.client().rename_table(as_name(old), as_name(new))
        self._handle.job.note_rename(old, new)
        self._handle.copy_own_lrs()
        return version

    def pull(self, tables: Mapping[str, Any], min_version: int | None = None) -> Pulled:
        """Rows of many tables, once the store has reached `min_version`.

        They are from one version, unless the call spans nodes or is very large: see `Pulled`.
        A table's entry is ids, `Bags`, or a tuple of those, which gives a tuple. Ids on a GPU
        give a `torch.Tensor` on that GPU, ordered on its current stream.
        """
        require_mapping(tables, "the ids")
        entries = list(tables.items())
        requests = []
        pull = _pull_to_host
        for name, entry in entries:
            for ids in entry if isinstance(entry, tuple) else (entry,):
                requests.append((as_name(name), ids))
                if has_ids_on_gpu(ids):
                    pull = pull_to_gpus
        rows, version, newest = pull(
            self._handle.client(), requests, _version_or_zero(min_version, "min_version")
        )
        values = {}
        for name, entry in entries:
            is_tuple = isinstance(entry, tuple)
            values[name] = tuple(islice(rows, len(entry))) if is_tuple else next(rows)
        return Pulled(values, version, newest)

    def _pull_for_layers(
        self, features: list[Feature], trains: bool
    ) -> tuple[list[Floats], list[_native.PulledFeature], int]:
        """The rows, what `sum_ahead` needs for their gradients, and the version.

        The arrays must be contiguous and of the store's types, and must never be edited. With
        `trains`, it does that part of the sums' work which needs only the ids.
        """
        return self._handle.client().pull_for_layers(features, trains)

    @overload
    def push(
        self,
        tables: Mapping[str, Any] | None = None,
        dense: Mapping[str, ArrayLike] | None = None,
        base_version: _Versions = None,
        lr: _Rates = None,
        wait: Literal[True] = True,
    ) -> int: ...

    @overload
    def push(
        self,
        tables: Mapping[str, Any] | None = None,
        dense: Mapping[str, ArrayLike] | None = None,
        base_version: _Versions = None,
        lr: _Rates = None,
        *,
        wait: Literal[False],
    ) -> Future[int]: ...

    def push(
        self,
        tables: Mapping[str, Any] | None = None,
        dense: Mapping[str, ArrayLike] | None = None,
        base_version: _Versions = None,
        lr: _Rates = None,
        wait: bool = True,
    ) -> int | Future[int]:
        """Updates all these tables and dense parameters, or none. Gives the version.

        A table's entry is `(ids or Bags, gradients)`, or a list of such pairs, which make one
        update. A dense entry is a gradient, or `(row ids, gradients)` for some of its rows.

        `lr` and `base_version` are one number, or a dict by table with the key None for dense
        parameters. `base_version` defaults to this client's latest pull of each table.

        With `wait=False` the result is a future, and the arrays may be reused at once. An error
        that nobody read is raised by the next `push`, `flush` or `close`.
        """
        result = self._push(tables, dense, base_version, lr, wait)
        return result if isinstance(result, int) else self._handle.pending.add_push(result)

    def _push(
        self,
        tables: Mapping[str, Any] | None,
        dense: Mapping[str, ArrayLike] | None,
        base_version: _Versions,
        lr: _Rates,
        wait: bool,
        revision: int | None = None,
        round: tuple[int, int, int] | None = None,
        hyperparameters: Mapping[str, Hyperparameters] | None = None,
    ) -> int | _native.PendingPush:
        """With a `revision`, it raises TablesChanged if a table is newer than that.

        A `round` is a job's id, this process's rank in the job, and the number of ranks.
        """
        on_host, on_gpus = ([], []) if tables is None else as_gradients(tables)
        if self._handle.job.leftovers:
            names = [*(tables or ()), *(() if dense is None else [""])]
            self._handle.job.check_no_leftover(self._handle.client(), names)
        return self._handle.client().push(
            on_host,
            [] if dense is None else as_tensors(dense, gradients=True),
            per_table(lr, "lr", float, as_number),
            per_table(base_version, "base_version", int, as_count),
            bool(wait),
            on_gpus,
            revision,
            round,
            hyperparameters or {},
        )

    def init_dense(
        self,
        parameters: Mapping[str, ArrayLike],
        optimizer: Optimizer | str | None = None,
        version: int | None = None,
    ) -> bool:
        """Creates the dense parameters. Gives True to the first caller. Later ones change nothing.

        It takes the larger of `version` and the next version. Imported parameters keep their
        values: the first caller sets only their optimizer, and gets False.
        """
        return self._handle.client().init_dense(
            as_tensors(parameters),
            to_json("sgd" if optimizer is None else optimizer, "optimizer"),
            _version_or_zero(version, "version"),
        )

    def assign_dense(self, parameters: Mapping[str, ArrayLike]) -> int:
        """Sets or adds dense parameters, after `init_dense`. Their slots start afresh."""
        return self._handle.client().assign_dense(as_tensors(parameters))

    def pull_dense(
        self, since: int | None = None, min_version: int | None = None
    ) -> DenseParameters | None:
        """All dense parameters, or None if none changed after version `since`.

        `since=-1` stands for a caller that has nothing yet.
        """
        has_nothing = since is None or (isinstance(since, Integral) and since == -1)
        snapshot = self._handle.client().pull_dense(
            None if has_nothing else as_count(since, "since"),
            _version_or_zero(min_version, "min_version"),
        )
        return None if snapshot is None else DenseParameters(*snapshot)

    @property
    def version(self) -> int:
        """The newest committed version."""
        return self._handle.client().version()

    def status(self) -> dict[str, Any]:
        """The version, the settings, the storage, each table's spec and size, and the drafts."""
        status: dict[str, Any] = json.loads(self._handle.client().status())
        return status

    def flush(self) -> None:
        """Waits for pushes and checkpoints in flight, and raises an error that nobody read."""
        self._handle.client()  # After a fork, this replaces the parent's pending calls.
        self._handle.pending.flush()

    def close(self) -> None:
        """Flushes, and ends all calls.

        An embedded store writes a last checkpoint, if it has a directory, and frees its tables.
        """
        self._handle.close()

    def __repr__(self) -> str:
        where = self._handle.source or "in this process"
        return f"<embank.Store {where}{', closed' if self._handle.closed else ''}>"
