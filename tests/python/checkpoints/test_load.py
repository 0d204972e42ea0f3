"""`store.load`: copying tables from a checkpoint into a running store."""

from pathlib import Path

import pytest

import embank
from checks import DTYPES, OPTIMIZERS, contents, exact_table, noise, ones, refused, state
from data_directory import flip_bit
from history import IDS, train, trained


@pytest.fixture
def source(embedded):
    return embedded.open()


@pytest.mark.parametrize("dtype", DTYPES)
def test_loaded_tables_train_on_like_the_originals(source, shared_store, dtype):
    trained(source, dtype=dtype, shards=5).checkpoint()
    source.create_table("empty", 2, optimizer="adam", vocabulary_size=9, seed=4).push([], [])
    assert shared_store.load(train(source, 8, 12).checkpoint().path) == shared_store.version
    for store in source, shared_store:
        store.table("users").push(IDS, noise(0, len(IDS), 5))
    for part in "rows", "steps":
        assert state(shared_store)[part] == state(source)[part]
    assert shared_store.table("empty").spec.vocabulary_size == 9


def test_a_table_of_many_pages(source, shared_store):
    table = source.create_table("t", 512, optimizer=OPTIMIZERS["rowwise_adagrad"])
    table.push(range(6000), noise(0, 6000, 512))
    shared_store.load(source.checkpoint())
    same = contents(shared_store.table("t")) == contents(table)
    assert same


@pytest.mark.parametrize("tables", [["tags"], "tags", ("tags", "tags")])
def test_only_the_tables_named(source, tables):
    with embank.open() as store:
        store.load(trained(source).checkpoint(), tables)
        assert (store.tables(), state(store)["dense"]) == (["tags"], None)


@pytest.mark.one_node("it counts the shards of one node")
def test_a_table_that_exists_keeps_its_other_rows_its_layout_and_its_lr(source, shared_store):
    exact_table(source).push([1, 2], ones(2, 2))
    options = {"optimizer": embank.SGD(lr=0.5), "initializer": embank.Zeros(), "shards": 3}
    table = shared_store.create_table("t", 2, **options)
    table.assign([2, 3], 7 * ones(2, 2))
    with source.at(source.checkpoint()) as view:
        shared_store.load(view)
        assert view.tables() == ["t"]
    assert table.pull([1, 2, 3])[:, 0].tolist() == [-1, -1, 7]
    assert (table.num_shards, table.lr, table.steps) == (3, 0.5, 1)


def test_what_is_wrong_with_the_last_table_stops_the_first(source, shared_store):
    written = trained(source).checkpoint()
    with refused(shared_store, embank.NotFoundError, match="absent"):
        shared_store.load(written, ["users", "absent"])
    for tables in 5, [5], {"users": "renamed"}:
        with refused(shared_store):
            shared_store.load(written, tables)
    shared_store.create_table("tags", 4)
    with refused(shared_store, match="tags.*dim"):
        shared_store.load(written)
    shared_store.drop_table("tags")

    file = max(Path(written).glob("*.safetensors"), key=lambda file: file.stat().st_size)
    flip_bit(file, -1)
    with refused(shared_store, embank.CorruptCheckpointError, match=file.name):
        shared_store.load(written.path)


def test_an_overflowed_slot_is_found_before_the_first_change(source):
    exact_table(source)
    source.create_table("wild", 2, optimizer="adagrad").push([4, 5], [[1, 1], [1, 1e30]])
    with embank.open() as store, refused(store, match="wild.*id 5"):
        store.load(source.checkpoint())
    with embank.open(restore=source.checkpoint()) as store:
        assert state(store) == state(source)
