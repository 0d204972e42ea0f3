"""The systems that run the workloads. All start from the same rows."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch

import embank
from workloads import DIM, LR, Floats, Ids


class Contender(Protocol):
    def run(self, batch: Ids) -> object:
        """One timed operation."""

    def read(self, batch: Ids) -> Floats:
        """The rows for a batch, once every earlier operation has taken effect."""


def _filled_table(store: embank.Store, name: str, rows: Floats) -> embank.Table:
    table = store.create_table(name, DIM, optimizer=embank.Adagrad(lr=LR))
    for first in range(0, len(rows), 100_000):
        part = rows[first : first + 100_000]
        table.assign(np.arange(first, first + len(part)), part)
    return table


class EmbankStep:
    def __init__(self, store: embank.Store, rows: Sequence[Floats], grads: Floats) -> None:
        self._store = store
        self._names = [_filled_table(store, f"step{i}", one).name for i, one in enumerate(rows)]
        self._grads = grads

    def run(self, batch: Ids) -> object:
        rows = self._store.pull(dict(zip(self._names, batch, strict=True)))
        pairs = zip(batch, self._grads, strict=True)
        self._store.push(dict(zip(self._names, pairs, strict=True)))
        return rows

    def read(self, batch: Ids) -> Floats:
        return np.stack(list(self._store.pull(dict(zip(self._names, batch, strict=True))).values()))


class TorchStep:
    """Stock PyTorch: sparse `nn.Embedding` and `optim.Adagrad`."""

    def __init__(self, rows: Sequence[Floats], grads: Floats, threads: int) -> None:
        self._tables = [
            torch.nn.Embedding(len(one), DIM, sparse=True, _weight=torch.tensor(one))
            for one in rows
        ]
        self._optimizer = torch.optim.Adagrad([table.weight for table in self._tables], lr=LR)
        self._grads = list(torch.from_numpy(grads))
        self._threads = threads

    def _forward(self, batch: Ids) -> list[torch.Tensor]:
        torch.set_num_threads(self._threads)
        return [
            table(ids) for table, ids in zip(self._tables, torch.from_numpy(batch), strict=True)
        ]

    def run(self, batch: Ids) -> object:
        self._optimizer.zero_grad()
        rows = self._forward(batch)
        torch.autograd.backward(rows, self._grads)
        self._optimizer.step()
        return rows

    def read(self, batch: Ids) -> Floats:
        with torch.no_grad():
            return torch.stack(self._forward(batch)).numpy()


class EmbankLookup:
    def __init__(self, store: embank.Store, rows: Floats) -> None:
        self._table = _filled_table(store, "lookup", rows)

    def run(self, batch: Ids) -> object:
        return self._table.pull(batch)

    def read(self, batch: Ids) -> Floats:
        return self._table.pull(batch)


class TorchLookup:
    """`index_select`: a plain gather, with no hashing."""

    def __init__(self, rows: Floats, threads: int) -> None:
        self._rows = torch.from_numpy(rows)
        self._threads = threads

    def run(self, batch: Ids) -> object:
        return self._rows.index_select(0, torch.from_numpy(batch))

    def read(self, batch: Ids) -> Floats:
        torch.set_num_threads(self._threads)
        return self._rows.index_select(0, torch.from_numpy(batch)).numpy()
