"""A handle on one table of a store or of a checkpoint."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Literal, Protocol, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from embank import _native
from embank._arrays import (
    ArrayLike,
    Floats,
    Owner,
    as_count,
    as_ids,
    as_matrix,
    as_name,
    as_number,
    as_out,
    on_gpu,
    require_mapping,
)
from embank._base_store import BaseStore
from embank._batches import Bags, Rows, as_feature, has_ids_on_gpu
from embank._gpu_calls import pull_into, pull_to_gpus
from embank._spec import TableSpec, options_json, spec_from

_Out = TypeVar("_Out")


class _Tensor(Protocol):
    """A tensor of ids. Its rows are an array or a tensor, depending on the device that it is on."""

    @property
    def is_cuda(self) -> bool: ...


class Table:
    """Whichever table has this name in the store.

    Ids are an integer array, list or tensor of any shape. uint64 is taken by its bit pattern.
    """

    def __init__(self, store: BaseStore, name: str) -> None:
        self.store = store
        self.name = name
        self._owner = Owner(name)

    def _client(self) -> _native.Client:
        return self.store._handle.client()

    @overload
    def pull(self, ids: _Tensor | Bags, out: None = None) -> ArrayLike: ...

    @overload
    def pull(self, ids: object, out: None = None) -> Floats: ...

    @overload
    def pull(self, ids: ArrayLike | Bags, out: _Out) -> _Out: ...

    def pull(self, ids: ArrayLike | Bags, out: ArrayLike | None = None) -> ArrayLike:
        """float32 rows, of shape `ids.shape + (dim,)`. Stores nothing.

        An id that is not stored reads as its initial row. With `out`, the rows go there.
        Otherwise ids on a GPU give a `torch.Tensor` on that GPU, ordered on its current stream.
        """
        if out is None:
            if has_ids_on_gpu(ids):
                return next(pull_to_gpus(self._client(), [(self.name, ids)], 0)[0])
        elif on_gpu(out):
            pull_into(self._client(), self.name, ids, out)
            return out
        feature, shape = as_feature(self.name, ids)
        target = None if out is None else as_out(out, shape, self._owner)
        if target is not None and target.size > 0 and target.flags.carray:
            self._client().pull([(feature, target)], 0, ())
            return out
        (matrix,), _, _ = self._client().pull([(feature, None)], 0, ())
        rows = matrix if len(shape) == 1 else matrix.reshape((*shape, matrix.shape[1]))
        if target is None:
            return rows
        if target.shape != rows.shape:
            raise self._owner.error(f"the shape of out must be {rows.shape}, not {target.shape}")
        target[...] = rows
        return out

    @overload
    def push(
        self,
        ids: ArrayLike | Bags,
        grads: ArrayLike,
        lr: float | None = None,
        *,
        base_version: int | None = None,
        wait: Literal[True] = True,
    ) -> int: ...

    @overload
    def push(
        self,
        ids: ArrayLike | Bags,
        grads: ArrayLike,
        lr: float | None = None,
        *,
        base_version: int | None = None,
        wait: Literal[False],
    ) -> Future[int]: ...

    def push(
        self,
        ids: ArrayLike | Bags,
        grads: ArrayLike,
        lr: float | None = None,
        *,
        base_version: int | None = None,
        wait: bool = True,
    ) -> int | Future[int]:
        """One optimizer step; duplicate ids are summed first. Gives the version."""
        entry = {self.name: (ids, grads)}
        if lr is not None:
            lr = as_number(lr, f"table {self.name!r}: lr")
        if wait:
            return self.store.push(entry, base_version=base_version, lr=lr)
        return self.store.push(entry, base_version=base_version, lr=lr, wait=False)

    def assign(
        self,
        ids: ArrayLike,
        rows: ArrayLike,
        slots: Mapping[str, ArrayLike] | None = None,
        steps: int | None = None,
    ) -> int:
        """Sets rows and slots, and gives the version. `steps` sets the table's step count.

        Slots not given start afresh. The last duplicate wins.
        """
        return self._client().assign(self.name, *as_assignment(self.name, ids, rows, slots, steps))

    def retrieve(self, ids: ArrayLike) -> Rows:
        """Rows with their slots, for the ids in flat order. Initial values if not stored."""
        return Rows(*self._client().retrieve(self.name, as_ids(ids, self._owner)))

    def scan(self, shard: int | None = None) -> Iterator[Rows]:
        """What is stored, or one shard of it, in pages of a few MiB.

        It is no snapshot, but each id that is stored throughout comes exactly once. If the
        table is altered meanwhile, the scan ends with an `UnavailableError`.
        """
        if shard is not None:
            shard = as_count(shard, f"table {self.name!r}: shard", 2**32)
        client = self._client()
        scanner = client.scan(self.name, shard)

        def pages() -> Iterator[Rows]:
            while self._client() is client:
                if (page := scanner.next()) is None:
                    return
                yield Rows(*page)
            raise self._owner.error("a scan cannot go on after a fork: start a new one")

        return pages()

    def remove(self, ids: ArrayLike) -> int:
        """Removes rows with their slots, and gives the version. Unknown ids are no error."""
        return self._client().remove(self.name, as_ids(ids, self._owner))

    def alter(self, /, **options: Any) -> int:
        """Changes options while training goes on, and gives the version. All clients follow.

        The options are `optimizer`, `dtype`, `combiner`, `vocabulary_size`, `admit_after`,
        `max_pending`, `ttl_steps` and `max_rows`, as for `create_table`. None lifts a limit.

        Rows and steps stay. Slots stay if the optimizer's kind does, and otherwise start afresh.
        It is refused, with nothing changed, if rows would be lost or would not fit in memory.
        """
        text, job = options_json(self.name, options), self.store._handle.job
        version = self._client().alter(self.name, text)
        if not job.saves:  # Before its first save or load, a program says what it wants to train.
            job.note_options(self.name, text)
        self.store._handle.copy_own_lrs()
        return version

    def contains(self, ids: ArrayLike) -> NDArray[np.bool_]:
        """Which ids are stored, in the shape of `ids`."""
        ids = as_ids(ids, self._owner)
        return self._client().contains(self.name, ids).view(np.bool_).reshape(ids.shape)

    def __contains__(self, id: int) -> bool:
        found = self.contains(id)
        if found.size != 1:
            raise self._owner.error("`in` takes one id: use contains() for several")
        return bool(found.item())

    def __len__(self) -> int:
        return self._client().size(self.name)

    def __bool__(self) -> bool:
        """True even when empty, like any handle."""
        return True

    @property
    def spec(self) -> TableSpec:
        return spec_from(self.name, self._client().spec(self.name))

    @property
    def dim(self) -> int:
        return self.spec.dim

    @property
    def num_shards(self) -> int:
        """The table's shards on all nodes together. `spec.shards` is the number on one node."""
        return self._client().num_shards(self.name)

    @property
    def steps(self) -> int:
        """The pushes applied to this table. A sync round counts as one."""
        return self._client().steps(self.name)

    @property
    def lr(self) -> float:
        """What this client's pushes use: the lr that it gave to `create_table`, or the spec's.

        Once an alter has changed the optimizer's kind or lr, it is the spec's.
        """
        return self._client().lr(self.name)

    def __repr__(self) -> str:
        return f"<embank.Table {self.name!r}>"


def as_assignment(
    name: str,
    ids: ArrayLike,
    rows: ArrayLike,
    slots: Mapping[str, ArrayLike] | None,
    steps: int | None,
) -> tuple[NDArray[np.int64], Floats, dict[str, Floats], int | None]:
    """Checks the arguments of `assign`, and gives them as the native client takes them."""
    owner = Owner(name)
    ids = as_ids(ids, owner)
    slots = {} if slots is None else slots
    require_mapping(slots, f"table {name!r}: slots")
    return (
        ids,
        as_matrix(rows, ids.shape, owner, "the rows"),
        {
            as_name(slot, "slot"): as_matrix(values, ids.shape, owner, f"slot {slot!r}")
            for slot, values in slots.items()
        },
        None if steps is None else as_count(steps, f"table {name!r}: steps"),
    )


def open_table(store: BaseStore, name: str) -> Table:
    """Raises `NotFoundError` if the store has no such table."""
    store._handle.client().spec(as_name(name))
    store._handle.job.opened.add(name)
    return Table(store, name)
