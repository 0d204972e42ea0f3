"""What an alter does to stored rows and slots, and when it is refused for their sake."""

import numpy as np
import pytest

import embank
from checks import OPTIMIZERS, contents, exact_table, noise, ones, refused
from data_directory import settings
from imported_table import build
from support import run_python

IDS = np.arange(-50, 350)


def train(table, first=0):
    for step in range(first, first + 2):
        table.push(IDS[step::2], noise(step, len(IDS[step::2]), table.spec.dim))
    return table


def twin(store, table, kept, **options):
    """A new table with these options, to which the rows and the `kept` slots are assigned."""
    if "twin" in store.tables():
        store.drop_table("twin")
    other = store.create_table("twin", table.spec.dim, seed=table.spec.seed, **options)
    found = table.retrieve(IDS)
    slots = {name: found.slots[name] for name in kept}
    other.assign(IDS, found.rows, slots or None, table.steps)
    return other


def test_a_table_trains_on_like_one_that_was_assigned_its_rows(shared_store):
    momentum = {"lr": 0.1, "momentum": 0.5}
    table = train(shared_store.create_table("t", 5))
    for optimizer, dtype, kept in [
        (embank.SGD(**momentum), "float32", []),
        (OPTIMIZERS["momentum"], "float16", ["momentum"]),
        (embank.SGD(**momentum, flavor="tensorflow"), "float16", []),
        (OPTIMIZERS["adagrad"], "bfloat16", []),
        (OPTIMIZERS["ftrl"], "float16", []),
        (embank.Adam(), "float32", []),
        (OPTIMIZERS["adam"], "float32", ["m", "v"]),
        (embank.Adam(lr=0.5), "bfloat16", ["m", "v"]),
        (OPTIMIZERS["rowwise_adagrad"], "bfloat16", []),
        (OPTIMIZERS["sgd"], "float32", []),
    ]:
        other = twin(shared_store, table, kept, optimizer=optimizer, dtype=dtype)
        table.alter(optimizer=optimizer, dtype=dtype)
        assert contents(train(table)) == contents(train(other))


def test_an_alter_that_would_lose_rows_is_refused(shared_store):
    table = exact_table(shared_store, ttl_steps=100)
    table.assign([-1], ones(1, 2))
    table.push([9], ones(1, 2))
    table.assign([5], 70_000 * ones(1, 2))
    for options, cause in [
        ({"vocabulary_size": 10}, "id -1, which is outside a vocabulary_size of 10"),
        ({"max_rows": 2}, "max_rows of 2 would evict"),
        ({"ttl_steps": 1}, "expire at once: that of id -1"),
        ({"dtype": "float16"}, "id 5 has .* too large for the new dtype"),
    ]:
        with refused(shared_store, match=f"table 't'.*{cause}"):
            table.alter(**options)
    table.alter(ttl_steps=2, max_rows=3, dtype="bfloat16")
    table.push([9], ones(1, 2))  # The row for -1 expires.
    with refused(shared_store, match="id 9"):
        table.alter(vocabulary_size=9)
    table.alter(vocabulary_size=10, ttl_steps=None)
    assert sorted(contents(table)) == [5, 9]


def test_an_alter_past_the_memory_limit_is_refused_and_the_node_starts_again(directory):
    config = settings(node={"memory": "32MiB", "shards": 2})
    store = directory.open(config)
    table, ids = exact_table(store, dim=256), np.arange(11_000)
    table.assign(ids, ones(len(ids), 256))
    version = store.version
    with pytest.raises(embank.OutOfCapacityError, match=r"'t'.*memory limit of 32 MiB"):
        table.alter(optimizer=embank.Adam())
    assert store.version == version
    table.alter(optimizer=embank.Adagrad())  # The new size fits, though both together would not.
    assert len(table) == len(ids)

    directory.crash()
    table = directory.open(config).table("t")
    assert list(table.retrieve([0]).slots) == ["accumulator"]
    assert (table.pull(ids) == 1).all()


def test_an_imported_table_takes_no_spec_that_does_not_fit(directory, tmp_path):
    config = settings(node={"memory": "32MiB", "shards": 2})
    ids = np.arange(11_000)
    imported = build(tmp_path / "imported", ids, ones(len(ids), 256))
    store = directory.open(config, restore=imported)
    with pytest.raises(embank.OutOfCapacityError, match=r"'t'.*memory limit of 32 MiB"):
        store.create_table("t", 256, optimizer=embank.Adam())
    assert store.version == 7

    directory.crash()
    store = directory.open(config)
    assert store.table("t").spec.imported
    table = store.create_table("t", 256, optimizer=embank.Adagrad())
    assert (table.pull(ids) == 1).all()


@pytest.mark.long
def test_an_alter_that_would_move_too_much_between_nodes_is_refused(new_cluster, connect):
    store = connect(new_cluster())
    table, ids = exact_table(store, dim=1024), np.arange(30_000)
    table.assign(ids, ones(len(ids), 1024))
    with pytest.raises(embank.InvalidArgumentError, match="would have to move between nodes"):
        table.alter(admit_after=2, max_pending=10)
    assert len(table) == len(ids)


@pytest.mark.footprint
def test_an_alter_makes_no_second_copy_and_gives_memory_back():
    output = run_python("""
        from pathlib import Path
        import numpy as np
        import embank

        def megabytes(field):
            lines = Path("/proc/self/status").read_text().splitlines()
            return next(int(line.split()[1]) >> 10 for line in lines if line.startswith(field))

        table, rows = embank.open().create_table("t", 1024, shards=2), np.ones((256, 1024), "f4")
        for first in range(0, 32768, len(rows)):
            table.assign(np.arange(first, first + len(rows)), rows)
        len(table)
        before = megabytes("VmRSS")
        table.alter(optimizer="adagrad")
        len(table)
        grown = megabytes("VmHWM") - before
        table.alter(optimizer="sgd", dtype="float16")
        len(table)
        print(grown, megabytes("VmRSS") - before)
    """)
    grown, left = map(int, output.split())
    assert 100 < grown < 128 + 32  # The rows take 128 MiB, and so do the new slots.
    assert left < -40
