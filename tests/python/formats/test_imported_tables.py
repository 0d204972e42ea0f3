"""What an import could not know is set by the first create_table, and by the first init_dense."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embank
from checks import OPTIMIZERS, assert_same_bits, contents, noise, ones
from data_directory import settings
from imported_table import IDS, ROWS, WEIGHTS, build, expected, train


@pytest.fixture
def imported(tmp_path):
    return build(tmp_path / "imported")


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_table_takes_the_first_spec_and_keeps_it(directory, imported, name):
    options = {"optimizer": OPTIMIZERS[name], "initializer": 0.5, "seed": 3, "combiner": "sum"}
    store = directory.open(restore=imported)
    assert (store.version, store.table("t").spec.imported) == (7, True)
    table = train(store.create_table("t", 4, **options))
    assert (table.spec.imported, table.spec.combiner, store.version) == (False, "sum", 11)
    assert contents(table) == expected(**options)
    with pytest.raises(embank.InvalidArgumentError, match="combiner"):
        store.create_table("t", 4, **{**options, "combiner": "mean"})

    directory.crash()  # The store reopens first from the log, and then from a checkpoint.
    assert contents(train(directory.open().table("t"), 3)) == expected(2, **options)
    directory.stop()
    assert contents(directory.open().create_table("t", 4, **options)) == expected(2, **options)


def test_slots_and_steps_go_on(embedded, tmp_path):
    slots = {"m": noise(2, *ROWS.shape), "v": noise(3, *ROWS.shape) ** 2}
    store = embedded.open(restore=build(tmp_path / "adam", slots=slots, steps=9, optimizer="adam"))
    with pytest.raises(embank.InvalidArgumentError, match=r"slots \(m, v\).*would be lost"):
        store.create_table("t", 4, optimizer=embank.Adagrad())
    optimizer = embank.Adam(lr=0.3, betas=(0.5, 0.6), amsgrad=True)
    table = train(store.create_table("t", 4, optimizer=optimizer))
    assert contents(table) == expected(slots=slots, before=9, optimizer=optimizer)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dim": 5}, "dim is 4, not 5"),
        ({"dim": 4, "dtype": "float16"}, "dtype"),
        ({"dim": 4, "vocabulary_size": 2997}, "vocabulary_size of 2998"),
    ],
)
def test_a_spec_that_would_lose_something_changes_nothing(embedded, imported, options, cause):
    store = embedded.open(restore=imported)
    with pytest.raises(embank.InvalidArgumentError, match=cause):
        store.create_table("t", **options)
    assert store.version == 7
    assert_same_bits(store.create_table("t", 4, vocabulary_size=2998).pull(IDS), ROWS)


def test_16_bit_rows_may_widen(embedded, tmp_path):
    rows = ROWS.astype(np.float16).astype(np.float32)
    store = embedded.open(restore=build(tmp_path / "half", rows=rows, dtype="float16"))
    assert_same_bits(store.create_table("t", 4).pull(IDS), rows)


def test_a_client_that_knew_the_imported_table_goes_on(served, imported, connect):
    early = served.open(restore=imported).table("t")
    early.pull(IDS)
    connect(served.node).create_table("t", 4, optimizer=OPTIMIZERS["adam"])
    assert contents(train(early)) == expected(optimizer=OPTIMIZERS["adam"])


def test_a_checkpoint_that_is_being_written_keeps_the_old_table(embedded, tmp_path):
    ids = np.arange(300_000)
    rows = noise(4, len(ids), 32)
    store = embedded.open(restore=build(tmp_path / "large", ids, rows))
    during = store.checkpoint(full=True, wait=False)
    table = store.create_table("t", 32, optimizer=embank.Adagrad(lr=1.0))
    table.push(ids[::7], ones(len(ids[::7]), 32))
    with embank.Checkpoint(during.result().path) as before:
        assert before.table("t").spec.imported
        assert_same_bits(before.table("t").pull(ids), rows)
    with embank.Checkpoint(store.checkpoint().path) as after:
        assert_same_bits(after.table("t").pull(ids), table.pull(ids))


def test_dense_parameters_take_the_first_optimizer(directory, imported):
    def step(store):
        store.push(dense={"w": ones(3, 2)})
        return store.pull_dense()["w"]

    with embank.open() as plain:
        plain.init_dense({"w": WEIGHTS}, OPTIMIZERS["adam"])
        wanted = [step(plain) for _ in range(3)]
    store = directory.open(restore=imported)
    assert not store.init_dense({"w": ones(3, 2)}, OPTIMIZERS["adam"])
    assert not store.init_dense({"w": ones(3, 2)}, OPTIMIZERS["sgd"])
    assert_same_bits(step(store), wanted[0])
    directory.crash()
    assert_same_bits(step(directory.open()), wanted[1])
    directory.stop()
    assert_same_bits(step(directory.open()), wanted[2])


def test_what_an_import_kept_goes_into_every_checkpoint(directory, imported):
    train(directory.open(restore=imported).table("t"))
    directory.stop()
    with embank.Checkpoint(directory.open().checkpoint({"mine": b"e"}).path) as written:
        assert written.extra == {"imported/kept": b"abc", "mine": b"e"}


@pytest.mark.parametrize("created_first", [True, False])
def test_an_import_loads_into_a_running_store(store, imported, created_first):
    options = {"optimizer": OPTIMIZERS["adagrad"]}
    if created_first:
        store.create_table("t", 4, **options)
    store.load(imported)
    assert contents(train(store.create_table("t", 4, **options))) == expected(**options)


def test_workers_of_a_cluster_all_create_it_at_once(new_cluster, connect, imported):
    cluster = new_cluster(config=settings(checkpoint={"dir": "shared"}), durable=True, start=False)
    cluster.start("--restore", imported)
    options = {"optimizer": OPTIMIZERS["adam"]}
    together = threading.Barrier(3)

    def create(store):
        together.wait()
        store.init_dense({"w": ones(3, 2)}, OPTIMIZERS["adagrad"])
        return store.create_table("t", 4, **options)

    with ThreadPoolExecutor(3) as pool:
        table, *_ = pool.map(create, [connect(node) for node in cluster.nodes])
    assert contents(train(table)) == expected(**options)
    assert table.store.push(dense={"w": ones(3, 2)}) == 13
    cluster.kill()
    cluster.start()
    assert contents(train(table, 3)) == expected(2, **options)
    with embank.Checkpoint(table.store.checkpoint().path) as written:
        assert contents(written.table("t")) == expected(2, **options)
        np.testing.assert_allclose(written.pull_dense()["w"], WEIGHTS - 0.1, atol=1e-6)


def test_a_refused_row_leaves_no_output(tmp_path):
    with pytest.raises(embank.InvalidArgumentError, match="id 3 has a NaN"):
        build(tmp_path / "a" / "b", IDS[:2], np.float32([[0], [np.nan]]))
    assert not (tmp_path / "a").exists()


def test_a_folder_with_a_checkpoint_is_refused(imported):
    for folder in imported, imported.parent:
        with pytest.raises(embank.InvalidArgumentError, match="already holds"):
            build(folder)
