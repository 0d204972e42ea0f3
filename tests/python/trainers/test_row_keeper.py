"""The rows that go with a trainer's checkpoint files. The tests play the trainer."""

import io
import shutil

import numpy as np
import pytest

import embank
from data_directory import settings
from embank._marks import marks_of
from embank._trainer_rows.keeper import RowKeeper
from embank._trainer_rows.saved import SavedRows

IDS = np.array([-1, 2, 2**62])
KEEP_ONE = settings(checkpoint={"keep": 1})


def new_table(store, name="items", **options):
    return store.create_table(name, 3, **{"optimizer": "adam", "seed": 1, **options})


def train(table, ids=IDS):
    table.push(ids, table.pull(ids) + 1)


def content(table):
    found = table.retrieve(np.append(IDS, 7))
    slots = {name: each.tobytes() for name, each in found.slots.items()}
    return len(table), table.steps, found.rows.tobytes(), slots, marks_of(table.store, [table.name])


def save(keeper, table, path):
    """Trains, saves as a trainer would, and gives what the file must bring back."""
    train(table)
    keeper.save([table], path).write(path)
    keeper.prune()
    return content(table)


def loaded(table, path):
    SavedRows.read(path).bring_back([table])
    return content(table)


def count_tags(store):
    return sum(len(each.tags) for each in store.checkpoints())


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


@pytest.fixture
def table(embedded):
    return new_table(embedded.open(KEEP_ONE))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("include_rows", [False, True])
def test_rows_come_back_and_train_on_with_the_same_bits(shared_store, folder, dtype, include_rows):
    table = new_table(shared_store, dtype=dtype)
    saved = save(RowKeeper(include_rows), table, folder / "a")
    train(table)
    expected = content(table)[:-1]
    train(table, [7])
    assert loaded(table, folder / "a") == saved
    train(table)
    assert content(table)[:-1] == expected


def test_an_empty_table_and_a_large_one_are_carried(folder):
    with embank.open() as store:
        tables = [new_table(store), store.create_table("large", 1024, optimizer="adagrad")]
        train(tables[1], np.arange(1500))
        before, file = tables[1].retrieve(np.arange(1500)), io.BytesIO()
        RowKeeper().save(tables, None).write(file)
        for table in tables:
            train(table)
        SavedRows.read(io.BytesIO(file.getvalue())).bring_back(tables)
        assert [len(table) for table in tables] == [0, 1500]
        after = tables[1].retrieve(np.arange(1500))
        np.testing.assert_equal((after.rows, after.slots), (before.rows, before.slots))


def test_a_store_with_a_directory_keeps_the_rows_through_a_crash(directory, folder):
    table, keeper = new_table(directory.open(KEEP_ONE), ttl_steps=100), RowKeeper()
    saved = [save(keeper, table, folder / str(number)) for number in range(4)]
    assert not SavedRows.read(folder / "0").arrays
    directory.crash()
    table = directory.open(KEEP_ONE).table("items")
    for number in 0, 3, 1:
        assert loaded(table, folder / str(number)) == saved[number]


def test_the_users_own_checkpoints_are_not_pushed_out(table, folder):
    own, keeper = table.store.checkpoint(), RowKeeper()
    for _ in range(3):
        save(keeper, table, folder / "last")
    assert own in table.store.checkpoints()


def test_a_tag_goes_with_a_file_that_is_deleted_or_overwritten(table, folder):
    keeper = RowKeeper()
    best = save(keeper, table, folder / "best")
    save(keeper, table, folder / "worse")
    for _ in range(3):
        last = save(keeper, table, folder / "last")
    (folder / "worse").unlink()
    keeper.prune()
    assert count_tags(table.store) == 2
    assert sorted(each.name for each in folder.iterdir()) == ["best", "last"]
    assert (loaded(table, folder / "best"), loaded(table, folder / "last")) == (best, last)


@pytest.mark.parametrize(("name", "tags_after"), [("last", 1), ("new", 2)])
def test_no_tag_goes_while_a_file_is_written_in_the_background(table, folder, name, tags_after):
    keeper = RowKeeper()
    save(keeper, table, folder / "last")
    rows = keeper.save([table], folder / name)
    keeper.prune()
    assert count_tags(table.store) == 2
    rows.write(folder / name)
    keeper.prune()
    assert count_tags(table.store) == tags_after


@pytest.mark.parametrize("name", ["last", "new"])
@pytest.mark.parametrize("was_written", [False, True])
def test_a_kill_between_the_writes_loses_and_leaks_nothing(table, folder, name, was_written):
    keeper = RowKeeper()
    expected = {"last": save(keeper, table, folder / "last")}
    train(table)
    rows = keeper.save([table], folder / name)
    if was_written:
        rows.write(folder / name)
        expected[name] = content(table)

    keeper = RowKeeper()
    for _ in range(3):
        save(keeper, table, folder / "next")
    assert {each: loaded(table, folder / each) for each in expected} == expected
    for each in expected:
        (folder / each).unlink()
    keeper.prune()
    assert count_tags(table.store) == 1
    assert [each.name for each in folder.iterdir()] == ["next"]


def test_a_moved_folder_keeps_its_rows_while_later_runs_use_the_old_path(table, folder):
    saved = save(RowKeeper(), table, folder / "last")
    moved = folder.rename(folder.with_name("moved"))
    for _ in range(3):
        save(RowKeeper(), table, folder / "last")
    assert count_tags(table.store) == 2
    assert loaded(table, moved / "last") == saved


@pytest.mark.long
def test_a_copy_outlives_its_original_only_if_it_carries_the_rows(table, folder):
    saved = {}
    for name, keeper in {"tagged": RowKeeper(), "carried": RowKeeper(include_rows=True)}.items():
        saved[name] = save(keeper, table, folder / "last")
        shutil.copy(folder / "last", folder / name)
        for _ in range(20):  # Until no increment rests on it.
            save(keeper, table, folder / "last")
    assert loaded(table, folder / "carried") == saved["carried"]
    with pytest.raises(embank.NotFoundError, match="include_rows=True"):
        loaded(table, folder / "tagged")
    assert content(table) == saved["carried"]


def test_a_fresh_store_reads_the_first_ones_checkpoint(table, folder):
    saved = save(RowKeeper(), table, folder / "last")
    with embank.open() as fresh:
        assert loaded(new_table(fresh), folder / "last") == saved


def test_a_url_is_watched_too(table):
    import fsspec

    keeper, files = RowKeeper(), fsspec.filesystem("memory")
    for content_of_file in b"one", b"other":
        keeper.save([table], "memory://run/last")
        files.pipe("/run/last", content_of_file)
        keeper.prune()
        assert count_tags(table.store) == 1
    files.rm("/run", recursive=True)
    keeper.prune()
    assert count_tags(table.store) == 0


def test_rows_without_a_file_stay_until_they_are_released(table):
    keeper = RowKeeper()
    rows = keeper.save([table], None)
    keeper.prune()
    assert count_tags(table.store) == 1
    keeper.release(rows)
    assert count_tags(table.store) == 0


def test_tables_of_one_name_in_two_stores_each_get_their_own_rows(table, folder):
    with embank.open() as other:
        tables = [table, new_table(other, seed=2)]
        for each in tables:
            train(each)
        rows, saved = RowKeeper().save(tables, folder / "last"), list(map(content, tables))
        for each in tables:
            train(each)
        rows.bring_back(tables)
        assert list(map(content, tables)) == saved


def test_another_job_on_the_node_is_left_alone(served, connect, folder):
    table, theirs = new_table(served.open()), new_table(connect(served.node), "theirs")
    their_keeper = RowKeeper()
    their_keeper.save([theirs], folder / "unwritten")
    saved = save(RowKeeper(), table, folder / "last")
    train(table)
    train(theirs)
    before = content(theirs)
    assert loaded(table, folder / "last") == saved
    assert content(theirs) == before
    assert count_tags(table.store) == 2
    train(theirs)  # It gets no RolledBackError.


def test_a_load_does_not_undo_a_running_job_unless_forced(served, connect, folder):
    table = new_table(served.open())
    saved = save(RowKeeper(), table, folder / "last")
    train(table)
    trained, evaluators = content(table), connect(served.node).table("items")
    with pytest.raises(embank.ConflictError, match="another client is training table 'items'"):
        loaded(evaluators, folder / "last")
    assert content(table) == trained
    SavedRows.read(folder / "last").bring_back([evaluators], force=True)
    assert content(table) == saved


def test_a_frozen_table_that_another_run_has_trained_is_not_taken_back(embedded, folder):
    table = new_table(embedded.open())
    rows = RowKeeper().save([table], None, frozen=[table])
    train(table)
    embedded.stop()
    with pytest.raises(embank.ConflictError, match="had frozen table 'items'"):
        rows.bring_back([embedded.open().table("items")])


def test_an_option_that_the_program_now_states_stays(table, folder):
    save(RowKeeper(), table, folder / "last")
    with embank.open() as fresh:
        capped = new_table(fresh, ttl_steps=9)
        with pytest.warns(UserWarning, match="saved with another ttl_steps"):
            loaded(capped, folder / "last")
        assert capped.spec.ttl_steps == 9
        np.testing.assert_array_equal(capped.pull(IDS), table.pull(IDS))


def test_a_table_of_another_shape_is_refused(table, folder):
    save(RowKeeper(), table, folder / "last")
    with embank.open() as fresh, pytest.raises(embank.InvalidArgumentError, match="its dim is 4"):
        loaded(fresh.create_table("items", 4), folder / "last")


@pytest.mark.parametrize("option", [{"admit_after": 2}, {"ttl_steps": 5}, {"max_rows": 9999}])
def test_rows_that_cannot_be_carried_exactly_are_refused_ahead(option):
    with embank.open() as store, pytest.raises(embank.InvalidArgumentError, match="a directory"):
        RowKeeper().check([new_table(store, **option)])


def test_a_damaged_file_is_named(table, folder):
    save(RowKeeper(), table, folder / "last")
    (folder / "last").write_bytes((folder / "last").read_bytes()[:-40])
    with pytest.raises(embank.CorruptCheckpointError, match="last is damaged"):
        SavedRows.read(folder / "last")
