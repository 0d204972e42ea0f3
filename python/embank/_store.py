import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from numbers import Integral
from types import TracebackType
from typing import Any, Literal, overload

from embank import _native
from embank._arrays import ArrayLike, Owner, as_count, as_name, as_number
from embank._batches import DenseParameters, Pulled, as_feature, has_ids_on_gpu
from embank._checkpoint import Checkpoint
from embank._checkpoint_arguments import Extra, Which, as_extra, id_or_version
from embank._checkpoint_info import CheckpointInfo
from embank._gpu_calls import pull_to_gpus
from embank._handle import Handle
from embank._initializers import Initializer
from embank._loading import load_tables
from embank._optimizers import Optimizer
from embank._options import to_json
from embank._pushes import as_gradients, as_tensors, per_table, require_mapping
from embank._spec import dtype_name
from embank._table import Table
from embank.errors import InvalidArgumentError

_Versions = int | Mapping[str, int] | Mapping[str | None, int] | None
_Rates = float | Mapping[str, float] | Mapping[str | None, float] | None


def _version_or_zero(version: int | None, what: str) -> int:
    return 0 if version is None else as_count(version, what)


def _pull_to_host(
    client: _native.Client, requests: list[tuple[str, Any]], min_version: int
) -> tuple[Iterator[ArrayLike], int, int]:
    features = [as_feature(table, ids) for table, ids in requests]
    matrices, version, newest = client.pull(
        [(feature, None) for feature, _ in features], min_version, ()
    )
    rows = (
        matrix.reshape((*shape, matrix.shape[1]))
        for matrix, (_, shape) in zip(matrices, features, strict=True)
    )
    return rows, version, newest


class Store:
    """Tables and dense parameters, from `embank.open()` or `embank.connect()`.

    Safe to share between threads. After a fork or pickling, a connected store goes on as a new
    client. Every call ends within the timeout, and Ctrl-C interrupts one that waits.
    """

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    def create_table(
        self,
        name: str,
        dim: int,
        *,
        optimizer: Optimizer | str | None = None,
        initializer: Initializer | str | float | None = None,
        seed: int | None = None,
        dtype: Any = "float32",
        combiner: str = "mean",
        vocabulary_size: int | None = None,
        shards: int | None = None,
        device: str = "auto",
        admit_after: int = 1,
        max_pending: int = 1_048_576,
        ttl_steps: int | None = None,
        max_rows: int | None = None,
    ) -> Table:
        """Creates a table, or returns the one that has this spec already and takes no version.

        Another initializer or seed gives a warning, and the stored ones stay. Another lr is used
        for this client's pushes. `shards` and `device` are not compared. Any other difference is
        an error. The default optimizer is SGD(lr=0.01).

        An id gets a row once it has been pushed `admit_after` times, and up to `max_pending` ids
        are counted meanwhile. A row goes when `ttl_steps` steps have not touched it, or when it is
        the oldest beyond `max_rows`.

        The first call for an imported table sets its spec, and keeps its rows, slots and steps.
        """
        options = {
            "dim": dim,
            "optimizer": optimizer,
            "initializer": initializer,
            "seed": seed,
            "dtype": dtype_name(dtype),
            "combiner": combiner,
            "vocabulary_size": vocabulary_size,
            "shards": shards,
            "device": str(device),
            "admit_after": admit_after,
            "max_pending": max_pending,
            "ttl_steps": ttl_steps,
            "max_rows": max_rows,
        }
        owner = Owner(as_name(name))
        try:
            spec = to_json(options)
        except InvalidArgumentError as error:
            raise owner.error(str(error)) from None
        return self._create_table(name, spec)

    def _create_table(self, name: str, spec: str) -> Table:
        lr, notes = self._handle.client().create_table(name, spec)
        self._handle.learning_rates[name] = lr
        for note in notes:
            warnings.warn(note, stacklevel=3)
        return Table(self, name)

    def table(self, name: str) -> Table:
        self._handle.client().spec(as_name(name))
        return Table(self, name)

    def tables(self) -> list[str]:
        """Their names, oldest first."""
        return self._handle.client().tables()

    def drop_table(self, name: str) -> int:
        version = self._handle.client().drop_table(as_name(name))
        self._handle.learning_rates.pop(name, None)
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
        values = {
            name: tuple(next(rows) for _ in entry) if isinstance(entry, tuple) else next(rows)
            for name, entry in entries
        }
        return Pulled(values, version, newest)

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
        on_host, on_gpus = ([], []) if tables is None else as_gradients(tables)
        result = self._handle.client().push(
            on_host,
            [] if dense is None else as_tensors(dense, gradients=True),
            per_table(lr, "lr", as_number),
            per_table(base_version, "base_version", as_count),
            bool(wait),
            on_gpus,
        )
        return result if isinstance(result, int) else self._handle.pending.add_push(result)

    def init_dense(
        self,
        parameters: Mapping[str, ArrayLike],
        optimizer: Optimizer | str | None = None,
        version: int | None = None,
    ) -> bool:
        """True for the first caller. Later ones change nothing.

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
        snapshot = self._handle.client().pull_dense(
            None
            if since is None or (isinstance(since, Integral) and since == -1)
            else as_count(since, "since"),
            _version_or_zero(min_version, "min_version"),
        )
        return None if snapshot is None else DenseParameters(*snapshot)

    @overload
    def checkpoint(
        self, extra: Extra = None, full: bool = False, wait: Literal[True] = True
    ) -> CheckpointInfo: ...

    @overload
    def checkpoint(
        self, extra: Extra = None, full: bool = False, *, wait: Literal[False]
    ) -> Future[CheckpointInfo]: ...

    def checkpoint(
        self, extra: Extra = None, full: bool = False, wait: bool = True
    ) -> CheckpointInfo | Future[CheckpointInfo]:
        """Writes the whole store at one version, while pulls and pushes go on.

        `extra` is `{name: bytes}` to keep with it. Unless `full`, it may hold only what changed.
        It first waits for this client's pushes in flight, and for a checkpoint that is running.

        With `wait=False` the result is a future, and the version is fixed already. An error that
        nobody read is raised by `flush` or `close`.
        """
        kept = as_extra(extra)
        handle = self._handle
        writing = handle.client().begin_checkpoint(kept, bool(full))

        def written() -> CheckpointInfo:
            return CheckpointInfo(writing.wait(), handle, kept)

        return written() if wait else handle.pending.add_checkpoint(written)

    def checkpoints(self) -> list[CheckpointInfo]:
        """Those that are kept on the current history, oldest first."""
        return [CheckpointInfo(info, self._handle) for info in self._handle.client().checkpoints()]

    def restore(self, which: Which = None) -> CheckpointInfo:
        """Goes back to one of `checkpoints()`, by default the newest, and gives it.

        `which` may also be its version, id or path. Other clients that saw a later version get a
        `RolledBackError`. After a `CorruptCheckpointError` the store is as it was.
        """
        return CheckpointInfo(self._handle.client().restore(*id_or_version(which)), self._handle)

    def at(self, which: Which = None) -> Checkpoint:
        """A read-only view of a checkpoint, which is named as for `restore`."""
        return Checkpoint._from_store(self._handle.client().at(*id_or_version(which)), self._handle)

    def load(self, path: str | os.PathLike[str], tables: str | Iterable[str] | None = None) -> int:
        """Copies tables, with slots and steps, from a checkpoint that this process can read.

        A table that exists must have the same spec, and keeps its other rows. Damage or a spec
        that differs changes nothing. The copy takes many versions, and gives the newest.
        """
        with Checkpoint(path) as checkpoint:
            load_tables(self, checkpoint, tables)
        return self.version

    @property
    def version(self) -> int:
        """The newest committed version."""
        return self._handle.client().version()

    def status(self) -> dict[str, Any]:
        """The version, the settings, the storage, and each table's spec, rows and bytes."""
        status: dict[str, Any] = json.loads(self._handle.client().status())
        return status

    def flush(self) -> None:
        """Waits for pushes and checkpoints in flight, and raises an error that nobody read."""
        self._handle.flush()

    def close(self) -> None:
        """Flushes, and ends all calls.

        An embedded store writes a last checkpoint, if it has a directory, and frees its tables.
        """
        self._handle.close()

    def __enter__(self) -> "Store":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Store":
        """A copy of a model uses the same store."""
        return self

    def __repr__(self) -> str:
        where = self._handle.source or "in this process"
        return f"<embank.Store {where}{', closed' if self._handle.closed else ''}>"
