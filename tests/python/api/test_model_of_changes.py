"""Seeded random alters, renames, loads, tags and restores, between pushes and kills.

An embedded store, a node and a cluster of three get the same calls. They must agree with each
other in every bit and version, and with the plain model of retention_model.py. That knows which
rows a table has under any optimizer, and their values while its arithmetic is exact.
"""

import copy
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

import embank
from checks import floats, state
from data_directory import PATIENCE, settings
from retention_model import INITIAL, ModelTable

NAMES = ["a", "b", "c/d"]
TAGS = ["best", "day 1"]
IDS = np.array([*range(-20, 100), -(2**63), 2**63 - 1])
EXACT = embank.SGD(lr=1.0, momentum=1.0)
FORMATS = {
    "optimizer": [EXACT, embank.Adam(lr=0.1), embank.Adagrad(lr=0.1), embank.SGD(lr=0.1)],
    "dtype": ["float32", "bfloat16"],
}
# The smaller limits give a table 1, 2 or 4 partitions, and so move its rows between nodes.
RULES = {
    "admit_after": [1, 2, 3],
    "max_pending": [2**20, 20, 600],
    "ttl_steps": [None, 3, 12],
    "max_rows": [None, None, 30, 200, 2048, 5000],
}


@dataclass
class Expected:
    model: ModelTable
    formats: dict
    is_exact: bool = True

    def rules(self):
        return {key: getattr(self.model, key) for key in RULES}


class Embedded:
    def __init__(self, directory):
        self._directory = directory
        self.store = directory.open(settings(node={"shards": 1}))

    def restart(self, random):
        self._directory.crash() if random.random() < 0.7 else self._directory.stop()
        self.store = self._directory.open(settings(node={"shards": int(random.integers(1, 4))}))


class OneNode:
    def __init__(self, directory, connect):
        self._directory = directory
        directory.open(settings(node={"shards": 3}))
        self.address = directory.address
        self.store = connect(self, timeout=PATIENCE)

    def restart(self, random):
        self._directory.crash()
        self._directory.open(settings(node={"shards": int(random.integers(1, 4))}))


class ThreeNodes:
    def __init__(self, cluster, connect):
        self._cluster = cluster
        self.address = cluster.address
        self.store = connect(self, timeout=PATIENCE)

    def restart(self, random):
        node = self._cluster.nodes[random.integers(3)]
        node.keys["shards"] = int(random.integers(1, 4))
        node.kill()
        self._cluster.start()


class Run:
    """Each public method makes one random call on all the stores and on the model."""

    def __init__(self, embedded, served, seed):
        self.embedded, self.served = embedded, served
        self.random = np.random.default_rng(seed)
        self.tables = {}
        self.version = 0
        self.tags = {}  # The version and the tables of each.
        self.done = set()

    def create(self):
        name = self._pick(NAMES)
        if name in self.tables:
            return
        rules = self._options(RULES, 0.3)
        self.tables[name] = Expected(ModelTable(**rules), {"optimizer": EXACT, "dtype": "float32"})
        options = {"optimizer": EXACT, "initializer": embank.Constant(INITIAL), "seed": 1, **rules}
        self._change(lambda store: store.create_table(name, 2, **options).store.version)

    def drop(self):
        name = self._any_table()
        del self.tables[name]
        self._change(lambda store: store.drop_table(name))

    def push(self):
        name, ids = self._any_table(), self.random.choice(IDS, self._pick([0, 5, 60]))
        grads = self.random.integers(-2, 3, len(ids))
        self.tables[name].model.push(ids.tolist(), grads.tolist())
        self._change(lambda store: store.push({name: (ids, floats([grads, grads]).T)}))

    def alter(self):
        name, rules = self._any_table(), self._options(RULES, 0.35)
        formats = self._options(FORMATS, 0.15)
        table = self.tables[name]
        if not rules and not formats:
            return
        altered = table.model.altered(**rules)
        if altered is None:
            self._refused("alter", lambda store: store.table(name).alter(**rules, **formats))
            return
        table.model, table.formats = altered, table.formats | formats
        table.is_exact &= table.formats == {"optimizer": EXACT, "dtype": "float32"}
        self._change(lambda store: store.table(name).alter(**rules, **formats), kills=0.12)
        self.done.add("alter")

    def rename(self):
        old, new = self._any_table(), self._pick(NAMES)
        if new in self.tables:
            self._refused("rename", lambda store: store.rename_table(old, new))
            return
        self.tables[new] = self.tables.pop(old)
        self._change(lambda store: store.rename_table(old, new), kills=0.12)
        self.done.add("rename")

    def load(self):
        if not self.tags:
            return
        tag = self._pick(list(self.tags))
        old, new = self._pick(list(self.tags[tag][1])), self._pick(NAMES)
        slots, replace = self._pick([True, True, False]), self._pick([True, False, False])
        existing = None if replace else self.tables.get(new)
        source = self.tags[tag][1][old]
        loaded = merged(source, existing, slots) if existing else copied(source, slots)

        listed = self._pick([self.embedded, *self.served]).store.checkpoints()
        (path,) = (each.path for each in listed if tag in each.tags)

        def load(store):
            return store.load(path, {old: new}, slots=slots, replace=replace)

        # Each change to a draft takes a version too.
        if loaded is None:
            self._refused("load", load)
            self.version = self._agreed(lambda store: store.version)
            return
        self.tables[new] = loaded
        before, self.version = self.version, self._agreed(load, kills=0.12)
        assert self.version > before
        self.done.add("merge" if existing else "load")

    def tag(self):
        tag, full = self._pick(TAGS), self._pick([False, False, True])
        self.tags[tag] = self.version, copy.deepcopy(self.tables)
        assert self._agreed(lambda s: s.checkpoint(tag=tag, full=full).version) == self.version

    def untag(self):
        tag = self._pick(TAGS)
        if self.tags.pop(tag, None):
            self._agreed(lambda store: store.untag(tag))

    def restore(self):
        if not self.tags:
            return
        tag = self._pick(list(self.tags))
        before = self.version, self.tables
        self._go_to(self.tags[tag], tag)
        if self.version < before[0] and self.random.random() < 0.5:
            self.compare()
            self._go_to(before, before[0])
            self.done.add("undo")

    def restore_over_another_job(self):
        # Once is enough, since the node waits a while for the other job to leave.
        if not self.tags or "guard" in self.done:
            return
        tag, name = self._pick(list(self.tags)), self._any_table()
        for layout in self.served:
            with embank.connect(layout.address) as other:
                other.table(name).remove([1])
                before = state(layout.store)
                with pytest.raises(embank.ConflictError, match="force=True"):
                    layout.store.restore(tag)
                assert state(layout.store) == before
                layout.store.restore(tag, force=True)
        self.embedded.store.restore(tag)
        self.version, self.tables = copy.deepcopy(self.tags[tag])
        self.done.add("guard")

    def restart(self):
        self._pick([self.embedded, self.embedded, *self.served]).restart(self.random)
        self.compare()

    def compare(self):
        assert self._agreed(state)["version"] == self.version
        assert self._agreed(tags_of) == {tag: version for tag, (version, _) in self.tags.items()}
        pending = {name: len(table.model.pending) for name, table in self.tables.items()}
        assert self._agreed(pending_and_drafts) == (pending, [])
        for name, expected in self.tables.items():
            table, ids = self.embedded.store.table(name), list(expected.model.rows)
            assert (len(table), table.steps) == (len(ids), expected.model.steps)
            assert table.contains(ids).all()
            if expected.is_exact:
                got = table.retrieve(ids)
                (momentum,) = got.slots.values()
                pairs = zip(got.rows[:, 0].tolist(), momentum[:, 1].tolist(), strict=True)
                assert list(pairs) == expected.model.read(ids)

    def _agreed(self, call, kills=0.0):
        """Gives what all the stores answer. With that chance, a node is killed during the call."""
        answer = call(self.embedded.store)
        is_killed = self.random.random() < kills
        for layout in self.served:
            if not is_killed:
                assert call(layout.store) == answer
                continue
            with ThreadPoolExecutor(1) as thread:
                result = thread.submit(call, layout.store)
                time.sleep(self.random.random() / 200)  # Any moment will do.
                layout.restart(self.random)
                assert result.result() == answer
            self.done.add("kill")
        return answer

    def _change(self, call, kills=0.0):
        self.version += 1
        assert self._agreed(call, kills) == self.version

    def _refused(self, what, call):
        for layout in self.embedded, *self.served:
            with pytest.raises(embank.InvalidArgumentError):
                call(layout.store)
        self.done.add(f"refused {what}")

    def _go_to(self, expected, which):
        self.version, self.tables = copy.deepcopy(expected)
        assert self._agreed(lambda store: store.restore(which).version) == self.version
        self.done.add("restore")

    def _pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def _any_table(self):
        return self._pick(list(self.tables))

    def _options(self, choices, chance):
        chosen = [key for key in choices if self.random.random() < chance]
        return {key: self._pick(choices[key]) for key in chosen}


def tags_of(store):
    return {tag: each.version for each in store.checkpoints() for tag in each.tags}


def pending_and_drafts(store):
    status = store.status()
    return {name: table["pending"] for name, table in status["tables"].items()}, status["drafts"]


def put_rows(model, source, slots):
    """Gives the model the source's rows, as touched now."""
    ids = list(source.rows)
    model.assign(ids, [source.rows[id_][0] for id_ in ids], None)
    if slots:
        model.rows.update({id_: row for id_, row in source.rows.items() if id_ in model.rows})
    return model


def copied(source, slots):
    table = copy.deepcopy(source)
    if not slots:
        table.model = put_rows(ModelTable(**source.rules()), source.model, slots)
    return table


def merged(source, existing, slots):
    """None if the load must be refused."""
    compared = FORMATS if slots else ["dtype"]
    fitting = put_rows(ModelTable(**existing.rules()), source.model, slots).rows
    if len(fitting) < len(source.model.rows) or any(
        source.formats[key] != existing.formats[key] for key in compared
    ):
        return None
    table = copy.deepcopy(existing)
    put_rows(table.model, source.model, slots)
    if slots:
        table.model.steps = source.model.steps
    table.is_exact &= source.is_exact
    return table


SHARES = {
    Run.create: 4,
    Run.drop: 1,
    Run.push: 35,
    Run.alter: 16,
    Run.rename: 6,
    Run.load: 10,
    Run.tag: 6,
    Run.untag: 1,
    Run.restore: 4,
    Run.restore_over_another_job: 2,
    Run.restart: 3,
    Run.compare: 12,
}


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 20))]
)
def test_every_layout_follows_the_model_through_changes_to_tables(
    embedded, served, new_cluster, connect, seed
):
    cluster = ThreeNodes(new_cluster(3, durable=True), connect)
    run = Run(Embedded(embedded), [OneNode(served, connect), cluster], seed)
    calls = [call for call, share in SHARES.items() for _ in range(share)]
    for index in run.random.integers(len(calls), size=200):
        (calls[index] if run.tables else Run.create)(run)
    run.compare()
    if seed == 0:
        assert run.done == {
            *("alter", "rename", "load", "merge", "restore", "undo", "guard", "kill"),
            *("refused alter", "refused rename", "refused load"),
        }
