"""Seeded random calls on tables with admission, expiry and caps must match a model of the rules,
whatever happens to the store meanwhile: alters, checkpoints, restores, kills and other layouts."""

import copy
from pathlib import Path

import numpy as np
import pytest

import embank
from checks import INT64_MAX, INT64_MIN, floats, state
from data_directory import settings
from format_reader import read_books
from retention_model import INITIAL, ModelTable

RULES = {
    "admission": {"admit_after": 3, "max_pending": 1100},
    "expiry": {"ttl_steps": 5},
    "cap": {"max_rows": 2051},
    "tiny": {"admit_after": 2, "max_pending": 7, "max_rows": 3},
    "all": {"admit_after": 2, "max_pending": 1500, "ttl_steps": 12, "max_rows": 4099},
}
ALTERS = {
    "admit_after": [1, 1, 2, 4],
    "max_pending": [7, 600, 1500, 2**20],
    "ttl_steps": [None, None, 4, 30],
    "max_rows": [None, None, 3, 2051, 8200, 2**22],
}
IDS = np.array([INT64_MIN, INT64_MAX, *range(-100, 9000)])


class Run:
    """Each public method makes one random call on the store and on the model."""

    def __init__(self, store, restart, seed):
        self.store, self._restart = store, restart
        self.random = np.random.default_rng(seed)
        self.tables = {name: ModelTable(**rules) for name, rules in RULES.items()}
        self.saved = None
        self.writing = None
        optimizer = embank.SGD(lr=1, momentum=1)
        for name, rules in RULES.items():
            store.create_table(name, 1, optimizer=optimizer, initializer=INITIAL, **rules)

    def push(self):
        entries = {}
        for name, model in self._some_tables():
            ids, in_bag = self._ids(), self._ids()[:20]
            grads, for_bag = self._values(len(ids)), self._values(1)
            bag = embank.Bags(in_bag, [0, len(in_bag)], combiner="sum")
            entries[name] = [(ids, floats(grads).reshape(-1, 1)), (bag, [for_bag])]
            model.push(ids + in_bag, grads + for_bag * len(in_bag))
        if entries:
            self.store.push(entries)

    def assign(self):
        for name, model in self._some_tables():
            ids = self._ids(self._pick([None, None, 7000]))
            values = self._values(len(ids))
            steps = self._pick([None, None, None, 0, model.steps + 3, model.steps + 100])
            self.store.table(name).assign(ids, floats(values).reshape(-1, 1), steps=steps)
            model.assign(ids, values, steps)

    def remove(self):
        for name, model in self._some_tables():
            ids = self._ids()
            self.store.table(name).remove(ids)
            model.remove(ids)

    def alter(self):
        for name, model in self._some_tables():
            rules = {key: self._pick(ALTERS[key]) for key in ALTERS if self.random.random() < 0.5}
            if not rules:
                continue
            if altered := model.altered(**rules):
                self.store.table(name).alter(**rules)
                self.tables[name] = altered
            else:
                with pytest.raises(embank.InvalidArgumentError, match=r"would (evict|expire)"):
                    self.store.table(name).alter(**rules)

    def read(self):
        for name, model in self._some_tables():
            table, ids = self.store.table(name), self._ids()
            match self._pick(["pull", "retrieve", "contains"]):
                case "pull":
                    assert table.pull(ids).ravel().tolist() == [row[0] for row in model.read(ids)]
                case "retrieve":
                    assert pairs(table.retrieve(ids)) == model.read(ids)
                case "contains":
                    assert table.contains(ids).tolist() == [id_ in model.rows for id_ in ids]

    def compare_all(self):
        compare(self.store, self.tables)
        status = self.store.status()["tables"]
        assert all(status[name]["pending"] == len(self.tables[name].pending) for name in RULES)

    def checkpoint(self):
        self.finish_checkpoint()
        future = self.store.checkpoint(full=self.random.random() < 0.2, wait=False)
        self.writing = future, copy.deepcopy(self.tables)

    def finish_checkpoint(self):
        if self.writing is None:
            return
        (future, tables), self.writing = self.writing, None
        self.saved = future.result(), tables
        compare(embank.Checkpoint(self.saved[0].path), tables)
        for name, model in tables.items():
            if model.has_rules():
                same = read_books(Path(self.saved[0].path), name) == model.books()
                assert same, name

    def restore(self):
        self.finish_checkpoint()
        if self.saved:
            self.store.restore(self.saved[0].version)
            self.tables = copy.deepcopy(self.saved[1])

    def restart(self):
        self.finish_checkpoint()
        self.store = self._restart(self._pick([1, 2, 3, 7]))

    def _pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def _some_tables(self):
        return [pair for pair in self.tables.items() if self.random.random() < 0.7]

    def _ids(self, count=None):
        count = count or self._pick([0, 1, 30, 400, 1500])
        return IDS[(self.random.random(count) ** 2 * len(IDS)).astype(int)].tolist()

    def _values(self, count):
        return self.random.integers(-2, 3, count).tolist()


def pairs(rows):
    return list(
        zip(rows.rows.ravel().tolist(), rows.slots["momentum"].ravel().tolist(), strict=True)
    )


def compare(store, models):
    for name, model in models.items():
        table = store.table(name)
        assert (len(table), table.steps) == (len(model.rows), model.steps), name
        found = [
            p for part in table.scan() for p in zip(part.ids.tolist(), pairs(part), strict=True)
        ]
        same = sorted(found) == sorted(model.rows.items())
        assert same, name


SHARES = {
    Run.push: 50,
    Run.assign: 8,
    Run.remove: 6,
    Run.alter: 5,
    Run.read: 16,
    Run.compare_all: 5,
    Run.checkpoint: 7,
    Run.restore: 3,
    Run.restart: 5,
}


def play(run, length):
    calls = [call for call, share in SHARES.items() for _ in range(share)]
    for index in run.random.integers(len(calls), size=length):
        calls[index](run)
    for call in Run.checkpoint, Run.push, Run.restart, Run.compare_all, Run.restore, Run.push:
        call(run)
    run.compare_all()


def seeds(quick, long):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.long) for n in range(quick, long))]


@pytest.fixture
def layout(request):
    devices = ["cuda:0" if request.config.getoption("gpu") else "cpu"]
    return lambda shards: settings(node={"shards": shards, "devices": devices})


@pytest.mark.parametrize("seed", seeds(1, 12))
def test_a_store_follows_the_rules(directory, layout, seed, request):
    def restart(shards):
        directory.crash()
        return directory.open(layout(shards))

    length = 60 if request.config.getoption("gpu") else 200
    play(Run(directory.open(layout(2)), restart, [seed, len(request.node.name)]), length)


@pytest.mark.parametrize("seed", seeds(1, 6))
def test_a_cluster_follows_the_rules(new_cluster, connect, seed):
    cluster = new_cluster(3, settings(checkpoint={"dir": "checkpoints"}), durable=True)
    store = connect(cluster)

    def restart(shards):
        node = cluster.nodes[shards % 3]
        node.keys["shards"] = shards
        node.restart()
        cluster.await_up()
        return store

    play(Run(store, restart, seed), 120)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_training_gives_the_same_bits_across_layouts_a_restore_and_a_kill(
    served, layout, tmp_path, config_file, dtype
):
    def train(store, first, end):
        for name, rules in RULES.items():
            store.create_table(name, 6, optimizer="adam", dtype=dtype, **rules)
        for step in range(first, end):
            ids = np.random.default_rng(step).integers(0, 6000, 1500)
            rows = store.pull(dict.fromkeys(RULES, ids))
            store.push({name: (ids, rows[name] + 0.1) for name in RULES})
        return store

    train(served.open(layout(3)), 0, 6).checkpoint()
    train(served.store, 6, 9)
    served.crash()
    written = train(served.open(layout(2)), 9, 12).checkpoint()
    with (
        embank.open(tmp_path / "next", config=config_file(layout(5)), restore=written) as restored,
        embank.open(config=config_file(layout(1))) as whole,
    ):
        same = state(train(restored, 12, 18)) == state(train(whole, 0, 18))
        assert same
