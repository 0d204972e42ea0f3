"""A `load` that is killed or overtaken just after its restore costs no job its newest save."""

import contextlib

import pytest

import embank
from checks import exact_table, ones, refused
from embank.torch import find_save, load, read_state, save
from jobs import job_fixture, steps, train  # noqa: F401


@contextlib.contextmanager
def after_restore(store, action):
    """Runs `action` as soon as a restore by this store has returned."""
    real = store._handle.client()

    class Client:
        def __getattr__(self, name):
            return getattr(real, name)

        def restore(self, *arguments):
            real.restore(*arguments)
            action()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store._handle, "client", Client)
        yield


def killed_load(store, *which, **options):
    def die():
        raise SystemExit

    with store, after_restore(store, die), pytest.raises(SystemExit):
        load(store, *which, **options)


def interleave(first, second):
    """The second job's newest save comes after the first's, but its last push before."""
    train(second, "b")
    save(second, {"b": 1}, tag="best")
    train(second, "b")
    train(first, "a")
    save(first, {"a": 1})
    train(first, "a")
    save(second, {"b": 2})


@pytest.mark.parametrize("next_to_load", ["a", "b"])
def test_a_killed_load_leaves_another_job_its_newest_save(job, served, next_to_load):
    with job() as second:
        first = job()
        interleave(first, second)
        killed_load(first)
    assert read_state(job("b")) == {"b": 2}
    if next_to_load == "a":
        assert load(job("a")) == {"a": 1}
        assert read_state(served.path, job().checkpoints()[-1]) == {"b": 2}
    for _ in range(2):
        with job("b") as second:
            assert load(second) == {"b": 2}
            assert steps(second) == {"b": 2, "a": 1}
            train(second, "b")


def test_a_job_that_takes_back_only_its_tables_finds_its_newest_save(job):
    first, second = job(), job()
    interleave(first, second)
    killed_load(first)
    train(job(), "a")
    second = job("b")
    train(second, "b")
    with refused(job(), embank.ConflictError, "table 'a'"):
        load(second)
    found = find_save(second)
    second.load(found, "b", replace=True)
    assert (read_state(found), steps(second)) == ({"b": 2}, {"b": 2, "a": 2})


def test_a_job_may_resume_and_train_while_anothers_load_is_under_way(job):
    first, second = job(), job()
    interleave(first, second)

    def overtake():
        with pytest.raises(embank.RolledBackError):
            train(second, "b")
        assert load(second) == {"b": 2}
        train(second, "b")

    with after_restore(first, overtake):
        assert load(first) == {"a": 1}
    assert load(second) == {"b": 2}
    assert steps(second) == {"b": 2, "a": 1}


@pytest.mark.parametrize("change", ["push", "assign", "dense"])
def test_a_save_whose_work_was_undone_by_force_stays_abandoned(job, change):
    first, second = job("a"), job("b")
    second.table("b").assign([1], ones(1, 2))
    if change == "dense":
        second.init_dense({"w": ones(2)})
    save(second, {"b": 1})
    save(first, {"a": 1})
    if change == "dense":
        second.assign_dense({"w": 2 * ones(2)})
    elif change == "assign":
        second.table("b").assign([1], 2 * ones(1, 2))
    else:
        train(second, "b")
    save(second, {"b": 2})
    killed_load(first, force=True)
    assert load(second) == {"b": 1}


@pytest.mark.parametrize("trains", [False, True])
def test_a_save_that_its_own_job_has_left_behind_does_not_come_back(job, trains):
    first, second = job(), job()
    train(first, "a")
    train(second, "b")
    save(first, {"a": 1})
    train(first, "a")
    save(second, {"b": 1}, tag="best")
    exact_table(second, "scratch")
    second.drop_table("scratch")
    if trains:
        train(second, "b")
    second.close()
    second = job("b")
    save(second, {"b": 2})
    assert load(second, "best") == read_state(second) == {"b": 1}
    killed_load(first)
    assert load(job("b")) == {"b": 1}


def test_a_save_at_the_same_version_does_not_hide_whose_load_it_was(job):
    first, second = job("a"), job("b")
    save(first, {"a": 1})
    save(second, {"b": 1})
    train(first, "a")
    save(second, {"b": 2})
    killed_load(first)
    assert load(second) == {"b": 2}


def test_a_plain_restore_leaves_later_saves_behind(job):
    store = job("a")
    older = save(store, {"step": 1})
    exact_table(store, "scratch")
    store.drop_table("scratch")
    save(store, {"step": 2})
    store.restore(older)
    assert load(store) == {"step": 1}


def test_a_load_keeps_the_save_of_a_job_that_reads_its_table(job):
    first, second = job("a"), job("a")
    interleave(first, second)
    assert load(first) == {"a": 1}
    assert read_state(first.checkpoints()[-1]) == {"b": 2}
    assert load(second) == {"b": 2}
    assert steps(second) == {"a": 1, "b": 2}


@pytest.mark.parametrize("others", [(), ("a",)])
def test_a_rename_outlasts_killed_loads(job, others):
    with job() as store:
        train(store, "old", *others)
        save(store, {"step": 1})
        train(store, "old")
        store.rename_table("old", "new")
    for _ in range(2):
        killed_load(job("new", *others))
    for _ in range(2):
        with job("new", *others) as store:
            assert load(store) == {"step": 1}
            assert steps(store) == dict.fromkeys(["new", *others], 1)
            train(store, "new")


def test_a_table_that_only_took_anothers_place_is_not_taken_for_it(job):
    with job() as store:
        train(store, "old")
        written = save(store, {"step": 1})
        store.drop_table("old")
        train(store, "new")
        store.restore(written)
    assert load(job("new")) is None


def test_a_table_that_was_added_to_the_configuration_stops_no_job(directory):
    store = directory.open()
    train(store, "a")
    save(store, {"step": 1})
    train(store, "a")
    directory.crash()
    with directory.open("[tables.added]\ndim = 3\nshards = 3\n") as store:
        exact_table(store, "a")
        for _ in range(2):
            assert load(store) == {"step": 1}
            train(store, "a")
        assert [name for _, name, _ in save(store, {})._saved_tables] == ["a"]
        assert steps(store) == {"a": 2, "added": 0}
        assert (store.table("added").dim, store.table("added").num_shards) == (3, 3)


def test_an_empty_table_that_another_job_has_saved_is_its_work(job):
    with job("a") as store:
        save(store, {"a": 0})
    with job("b") as store:
        save(store, {"b": 0})
    with refused(job(), embank.ConflictError, "table 'b'"):
        load(job("a"))
