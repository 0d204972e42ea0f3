"""Seeded random calls on a store and on plain dicts must give the same answers.

SGD on small whole numbers is exact in any order, so everything is compared with ==.
"""

from dataclasses import dataclass, field

import numpy as np
import pytest

import embank
from checks import INT64_MAX, INT64_MIN, floats

NAMES = ["a", "b", "c/d"]
IDS = np.array([*range(-60, 200), INT64_MIN, INT64_MAX, *(i << 40 for i in range(1, 40))])
DENSE_SHAPES = {"scalar": (), "vector": (3,), "matrix": (4, 2)}


@dataclass
class ModelTable:
    dim: int
    initial: int
    rows: dict = field(default_factory=dict)
    steps: int = 0

    def read(self, ids):
        rows = [self.rows.get(id_, np.full(self.dim, self.initial)) for id_ in ids.tolist()]
        return floats(rows).reshape(len(ids), self.dim)

    def update(self, ids, grads):
        for id_, grad in zip(ids.tolist(), grads, strict=True):
            self.rows[id_] = self.rows.get(id_, self.initial) - grad


class Run:
    """Each public method makes one random call on the store and on the model."""

    def __init__(self, store, seed):
        self.store = store
        self.random = np.random.default_rng(seed)
        self.tables = {}
        self.dense = None
        self.version = 0

    def create(self):
        name = self._pick(NAMES)
        if name not in self.tables:
            self.tables[name] = ModelTable(self._pick([1, 3, 8, 17]), self._pick([0, 5]))
            self.version += 1
        self.store.create_table(
            name,
            self.tables[name].dim,
            optimizer=embank.SGD(lr=1.0),
            initializer=embank.Constant(self.tables[name].initial),
            combiner="sum",
            shards=self._pick([1, 2, 7]),
        )

    def drop(self):
        name = self._pick(NAMES)
        if self.tables.pop(name, None):
            self.store.drop_table(name)
            self.version += 1
        with pytest.raises(embank.NotFoundError):
            self.store.pull({name: [1]})

    def push(self):
        lr = self._pick([1, 2])
        entries, dense = {}, {}
        for name in self._some(self.tables):
            model = self.tables[name]
            model.steps += 1
            entries[name] = []
            for _ in range(self._pick([1, 1, 3])):
                feature, ids, pooling = self._feature()
                grads = self._values(len(pooling), model.dim)
                entries[name].append((feature, grads))
                model.update(ids, lr * pooling.T @ grads)
        for name in self._some(self.dense or {}):
            dense[name] = self._values(*DENSE_SHAPES[name])
            self.dense[name] = self.dense[name] - lr * dense[name]
        if entries or dense:
            wait = self._pick([True, False])
            result = self.store.push(entries, dense=dense or None, lr=lr, wait=wait)
            self._changed(result if wait else result.result())

    def bad_push(self):
        entries = {name: ([1], self._values(1, model.dim)) for name, model in self.tables.items()}
        with pytest.raises(embank.NotFoundError):
            self.store.push(entries | {"unknown": ([1], self._values(1, 1))})

    def pull(self):
        features = {name: [self._feature(), self._feature()] for name in self._some(self.tables)}
        got = self.store.pull({name: (a[0], b[0]) for name, (a, b) in features.items()})
        assert got.version == self.version
        for name, both in features.items():
            for rows, (_, ids, pooling) in zip(got[name], both, strict=True):
                np.testing.assert_array_equal(rows, pooling @ self.tables[name].read(ids))

    def assign(self):
        for table, model in self._some_tables():
            ids, steps = self._ids(), self._pick([None, None, 0, 1000])
            rows = self._values(len(ids), model.dim)
            self._changed(table.assign(ids, rows, steps=steps))
            model.rows.update(zip(ids.tolist(), rows, strict=True))
            model.steps = model.steps if steps is None else steps

    def remove(self):
        for table, model in self._some_tables():
            ids = self._ids()
            self._changed(table.remove(ids))
            for id_ in ids.tolist():
                model.rows.pop(id_, None)

    def retrieve(self):
        for table, model in self._some_tables():
            ids = self._ids()
            np.testing.assert_array_equal(table.retrieve(ids).rows, model.read(ids))
            assert table.contains(ids).tolist() == [id_ in model.rows for id_ in ids.tolist()]

    def set_dense(self):
        name = self._pick(list(DENSE_SHAPES))
        values = {name: self._values(*DENSE_SHAPES[name])}
        first = self.store.init_dense(values, optimizer=embank.SGD(lr=1.0))
        assert first == (self.dense is None)
        if not first:
            self.store.assign_dense(values)
        self.dense = (self.dense or {}) | values
        self.version += 1

    def compare_all(self):
        assert self.store.version == self.version
        assert sorted(self.store.tables()) == sorted(self.tables)
        for name, model in self.tables.items():
            table = self.store.table(name)
            assert (len(table), table.steps) == (len(model.rows), model.steps)
            scanned = [
                pair
                for part in table.scan()
                for pair in zip(part.ids.tolist(), part.rows.tolist(), strict=True)
            ]
            assert sorted(scanned) == sorted((id_, row.tolist()) for id_, row in model.rows.items())
        if self.dense:
            got = {name: value.tolist() for name, value in self.store.pull_dense().items()}
            assert got == {name: value.tolist() for name, value in self.dense.items()}

    def _changed(self, version):
        self.version += 1
        assert version == self.version

    def _pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def _some(self, names):
        return [name for name in names if self.random.random() < 0.6]

    def _some_tables(self):
        return [(self.store.table(name), self.tables[name]) for name in self._some(self.tables)]

    def _ids(self):
        return self.random.choice(IDS, self._pick([0, 1, 5, 40, 200]))

    def _values(self, *shape):
        return floats(self.random.integers(-4, 5, shape))

    def _feature(self):
        """Ids or bags, their ids, and the matrix that takes their rows to the result."""
        ids = self._ids()
        if self.random.random() < 0.6:
            return ids, ids, np.eye(len(ids), dtype=np.float32)
        offsets = np.sort([0, *self.random.integers(0, len(ids) + 1, 4), len(ids)])
        weights, places = self._values(len(ids)), np.arange(len(ids))
        in_bag = (offsets[:-1, None] <= places) & (places < offsets[1:, None])
        return embank.Bags(ids, offsets, weights), ids, in_bag * weights


SHARES = {
    Run.create: 8,
    Run.drop: 2,
    Run.push: 30,
    Run.bad_push: 3,
    Run.pull: 15,
    Run.assign: 10,
    Run.remove: 12,
    Run.retrieve: 10,
    Run.set_dense: 2,
    Run.compare_all: 8,
}


@pytest.mark.parametrize(
    "seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(3, 30))]
)
def test_the_store_behaves_like_a_dict(store, seed):
    run = Run(store, seed)
    calls = [call for call, share in SHARES.items() for _ in range(share)]
    for index in run.random.integers(len(calls), size=800):
        calls[index](run)
    run.compare_all()
