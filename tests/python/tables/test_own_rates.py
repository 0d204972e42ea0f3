"""The rate that a client or a configuration states holds, or its owner is told."""

import pickle

import pytest

import embank
from checks import ones
from imported_table import build


def configured(lr):
    return f'[tables.t]\ndim = 4\noptimizer = {{kind = "sgd", lr = {lr}}}\n'


def with_own_rate(store):
    store.create_table("a", 2, optimizer=embank.SGD(0.5))
    return store.create_table("a", 2, optimizer=embank.SGD(0.125))


def test_an_own_rate_comes_back_with_a_restore(served):
    store = served.open()
    table = with_own_rate(store)
    saved = store.checkpoint(tag="before")
    store.rename_table("a", "b")
    assert store.table("b").lr == 0.125
    store.restore(saved, force=True)
    assert table.lr == 0.125
    table.alter(optimizer="adam")
    assert store.create_table("a", 2, optimizer=embank.Adam(0.25)).lr == 0.25
    store.restore(saved, force=True)
    assert table.lr == pickle.loads(pickle.dumps(table)).lr == 0.125


def test_only_another_kind_or_lr_ends_an_own_rate(shared_store):
    table = with_own_rate(shared_store)
    table.alter(optimizer=embank.SGD(0.5, weight_decay=0.1))
    assert table.lr == 0.125
    for lr in 0.25, 0.5:
        table.alter(optimizer=embank.SGD(lr))
        assert table.lr == lr


def test_an_edited_lr_in_the_configuration_is_reported(embedded):
    embedded.open(configured(0.01))
    embedded.stop()
    with pytest.warns(UserWarning, match=r"stored: its optimizer.lr is 0.01, not 0.5.*table.alter"):
        assert embedded.open(configured(0.5)).table("t").lr == 0.01


def test_a_reader_that_states_an_option_leaves_the_optimizer_to_the_trainer(directory, tmp_path):
    store = directory.open(restore=build(tmp_path / "imported"))
    for _ in range(2):
        assert store.create_table("t", 4, vocabulary_size=5000).spec.imported
        assert store.version == 8
    directory.crash()
    spec = directory.open().create_table("t", 4, optimizer=embank.Adam()).spec
    assert (spec.imported, spec.optimizer, spec.vocabulary_size) == (False, embank.Adam(), 5000)


def test_rows_alone_load_into_a_table_with_another_combiner(embedded):
    store = embedded.open()
    store.create_table("t", 2, combiner="sum", seed=1).assign([1], ones(1, 2))
    table = store.create_table("u", 2, combiner="mean", seed=1)
    store.load(store.checkpoint().path, {"t": "u"}, slots=False)
    assert (table.pull([1]).tolist(), table.spec.combiner) == ([[1, 1]], "mean")
