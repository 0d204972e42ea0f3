"""`store.load`: copying tables from a checkpoint into a running store."""

import contextlib
from pathlib import Path

import numpy as np
import pytest

import embank
import imported_table
from checks import DTYPES, OPTIMIZERS, contents, exact_table, noise, ones, refused, state
from data_directory import flip_bit, settings
from format_reader import read_books
from history import IDS, train, trained
from mid_copy import drafted_rows


@pytest.fixture
def source(embedded):
    return embedded.open()


@contextlib.contextmanager
def given_up(store, error=embank.InvalidArgumentError, match=None):
    """Like `refused`, for a load that has begun: its drafts took versions."""
    before = state(store)
    with pytest.raises(error, match=match):
        yield
    assert ({**state(store), "version": 0}, drafted_rows(store)) == ({**before, "version": 0}, {})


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
    for tables in 5, [5], {"users": 5}, {"users": ""}, {"users": "same", "tags": "same"}:
        with refused(shared_store):
            shared_store.load(written, tables)
    shared_store.create_table("tags", 4)
    with refused(shared_store, match="tags.*dim"):
        shared_store.load(written)
    shared_store.drop_table("tags")

    file = max(Path(written).glob("*.safetensors"), key=lambda file: file.stat().st_size)
    flip_bit(file, -1)
    with given_up(shared_store, embank.CorruptCheckpointError, match=file.name):
        shared_store.load(written.path)


def test_an_overflowed_slot_stops_the_load(source):
    exact_table(source)
    source.create_table("wild", 2, optimizer="adagrad").push([4, 5], [[1, 1], [1, 1e30]])
    with embank.open() as store, given_up(store, match="wild.*id 5"):
        store.load(source.checkpoint())
    with embank.open(restore=source.checkpoint()) as store:
        assert state(store) == state(source)


def test_renamed_tables_keep_their_initial_rows(source, shared_store):
    written = trained(source).checkpoint()
    shared_store.load(written, {"users": "tags", "tags": "users"})
    for old, new in ("users", "tags"), ("tags", "users"):
        assert contents(shared_store.table(new)) == contents(source.table(old))
        assert (
            shared_store.table(new).pull([999]).tobytes() == source.table(old).pull([999]).tobytes()
        )


def test_an_empty_choice_changes_nothing(source, shared_store):
    version = shared_store.version
    assert shared_store.load(trained(source).checkpoint(), []) == version == shared_store.version


def test_without_slots_the_optimizer_starts_afresh(source, shared_store):
    written, users = trained(source).checkpoint(), source.table("users")
    ids = list(contents(users))
    other = shared_store.create_table("other", 5, optimizer="adagrad", seed=users.spec.seed)
    other.push([999], ones(1, 5))
    with refused(shared_store, match="other.*optimizer"):
        shared_store.load(written, {"users": "other"})
    for name, steps in ("new", 0), ("other", 1):
        shared_store.load(written, {"users": name}, slots=False)
        table = shared_store.table(name)
        got, fresh = table.retrieve(ids), table.retrieve([-999] * len(ids))
        assert (table.steps, got.rows.tobytes()) == (steps, users.pull(ids).tobytes())
        assert got.slots
        assert all((got.slots[slot] == fresh.slots[slot]).all() for slot in got.slots)
    assert 999 in other


def test_an_import_without_its_slots_takes_any_optimizer(shared_store, tmp_path):
    slots = {"accumulator": ones(*imported_table.ROWS.shape)}
    imported = imported_table.build(tmp_path / "imported", slots=slots, optimizer="adagrad")
    shared_store.load(imported, slots=False)
    table = shared_store.create_table("t", 4, optimizer=OPTIMIZERS["adam"])
    expected = imported_table.expected(optimizer=OPTIMIZERS["adam"])
    assert contents(imported_table.train(table)) == expected


def test_replace_gives_the_checkpoints_table_and_leaves_the_others(source, shared_store):
    written = trained(source).checkpoint()
    users = shared_store.create_table("users", 2, vocabulary_size=2000)
    users.push([1000], ones(1, 2))
    exact_table(shared_store, "tags").push([1], ones(1, 2))
    shared_store.load(written, "users", replace=True)
    for table in users, source.table("users"):
        table.push(IDS, noise(0, len(IDS), 5))
    assert contents(users) == contents(source.table("users"))
    assert shared_store.table("tags").pull([1]).tolist() == [[-1, -1]]


@pytest.mark.parametrize("own_steps", [1, 300])
def test_a_load_does_not_age_the_other_rows(source, shared_store, own_steps):
    exact_table(source, ttl_steps=3).assign([1], ones(1, 2), steps=200)
    table = exact_table(shared_store, ttl_steps=3)
    table.assign([7], ones(1, 2), steps=own_steps)
    table.push([8], ones(1, 2))
    shared_store.load(source.checkpoint())
    assert table.steps == 200
    for left in [1, 7, 8], [1, 7, 8], [1, 8], []:
        assert sorted(contents(table)) == left
        table.push([], [])


def churn(table, first, end):
    for step in range(first, end):
        ids = np.random.default_rng(step).zipf(1.1, 1500) % 20_000
        table.push(ids, table.pull(ids) + noise(step, len(ids), 2))


@pytest.mark.parametrize(
    "rules",
    [
        {"ttl_steps": 6},
        {"max_rows": 2100},
        {"admit_after": 2, "max_pending": 1100, "ttl_steps": 9, "max_rows": 500},
    ],
    ids=["ttl", "cap", "all"],
)
def test_rows_come_and_go_as_if_there_had_been_no_load(source, new_store, rules):
    original = source.create_table("t", 2, optimizer="adam", **rules)
    churn(original, 0, 10)
    original.assign([], [], steps=2)  # The rows are now older than the table's steps.
    for first in 10, 12:
        source.checkpoint()
        churn(original, first, first + 2)
    written = source.checkpoint()
    churn(original, 14, 18)
    store = new_store(settings(limits={"max_push_bytes": 32_768}))
    for replace in False, True:
        store.load(written, replace=replace)
        churn(store.table("t"), 14, 18)
        same = contents(store.table("t")) == contents(original)
        assert same


def test_loaded_ages_and_counts_survive_a_crash(source, served):
    churn(source.create_table("t", 2, admit_after=2, ttl_steps=6, max_rows=500), 0, 10)
    written = source.checkpoint()
    served.open().load(written)
    served.crash()
    again = served.open().checkpoint()
    assert read_books(Path(again), "t") == read_books(Path(written), "t")


def test_pending_ids_need_no_room_for_rows(source, config_file):
    source.create_table("t", 2048, admit_after=2).push(np.arange(4000), ones(4000, 2048))
    with embank.open(config=config_file("[[node]]\nmemory = '16MiB'\nshards = 1")) as store:
        store.load(source.checkpoint())
        assert store.status()["tables"]["t"]["pending"] == 4000


def test_from_a_node_whose_files_are_out_of_sight(serve, connect, tmp_path):
    # The path leads to the node's files only from the node's own working directory.
    remote = connect(serve(flags=["--data", "/proc/self/cwd/hidden"], cwd=tmp_path))
    trained(remote).checkpoint()
    written = train(remote, 8, 12).checkpoint()
    assert not Path(written).exists()
    for checkpoint in written, remote.at():
        with embank.open() as store:
            store.load(checkpoint)
            assert state(store)["rows"] == state(remote)["rows"]


def test_a_table_with_other_limits_takes_all_rows_or_none(source, shared_store):
    exact_table(source, ttl_steps=50).push(np.arange(100), ones(100, 2))
    written = source.checkpoint()
    for name, limit in ("a", "max_rows"), ("b", "vocabulary_size"):
        table = exact_table(shared_store, name, seed=source.table("t").spec.seed, **{limit: 99})
        with given_up(shared_store, match=limit.partition("_size")[0]):
            shared_store.load(written, {"t": name})
        table.alter(**{limit: 100})
        shared_store.load(written, {"t": name})
        assert contents(table) == contents(source.table("t"))


def test_another_seed_stays_with_a_warning(source, shared_store):
    source.create_table("t", 2, seed=1).push([1], ones(1, 2))
    table = shared_store.create_table("t", 2, seed=2)
    with pytest.warns(UserWarning, match="keeps its stored seed"):
        shared_store.load(source.checkpoint())
    assert (table.spec.seed, contents(table)) == (2, contents(source.table("t")))
