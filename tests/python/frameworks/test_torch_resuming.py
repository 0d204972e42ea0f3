"""Which save `embank.torch.load` takes, when it is refused, and what `read_state` reads."""

import pickle

import pytest
import torch

import embank
import embank.torch
from checks import exact_table, ones, refused
from data_directory import settings
from embank.torch import Embedding, Optimizer, find_save, load, read_state, save
from jobs import job_fixture, steps, train  # noqa: F401
from vanishing import go_silent

SGD = embank.SGD(lr=1)


def step(*layers):
    optimizer = Optimizer(torch.nn.ModuleList(layers))
    sum(layer(torch.tensor([1])).sum() for layer in layers).backward()
    optimizer.step()


def test_an_evaluator_is_refused_and_reads_the_state(job):
    trainer, other, evaluator = job("a"), job(), job()
    save(trainer, {"step": 0})
    train(trainer, "a")
    train(other, "b")
    with refused(evaluator, embank.ConflictError, "127.0.0.1.*'b'.*read_state.*store.load.*force"):
        load(job())
    assert read_state(job()) == {"step": 0}
    assert load(job(), force=True) == {"step": 0}
    assert job().tables() == ["a"]


CHANGES = {
    "push": lambda store: train(store, "b"),
    "assign": lambda store: store.table("b").assign([1], ones(1, 2)),
    "create": lambda store: exact_table(store, "c"),
    "drop": lambda store: store.drop_table("b"),
    "alter": lambda store: store.table("b").alter(dtype="float16"),
    "rename": lambda store: store.rename_table("b", "c"),
    "dense": lambda store: store.init_dense({"w": ones(2)}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_work_of_a_job_that_is_gone_is_not_undone(embedded, change):
    with embedded.open() as other:
        exact_table(other, "b")
    with embedded.open() as store:
        train(store, "a")
        save(store, {"step": 1})
    with embedded.open() as other:
        CHANGES[change](other)
        if change == "create":
            other.table("c").assign([1], ones(1, 2))  # An empty table is nobody's work.
    store = embedded.open()
    exact_table(store, "a")
    with refused(store, embank.ConflictError, "did not use (table '[bc]'|the dense)"):
        load(store)
    assert load(store, force=True) == {"step": 1}
    assert steps(store) == {"b": 0, "a": 1}


@pytest.mark.parametrize("change", CHANGES)
def test_a_jobs_own_changes_are_undone(embedded, change):
    with embedded.open() as store:
        exact_table(store, "b")
        if change == "dense":
            store.init_dense({"w": ones(2)})
        save(store, {"step": 0})
        store.push(dense={"w": ones(2)}) if change == "dense" else CHANGES[change](store)
        assert load(store) == {"step": 0}
        assert (store.table("b").spec.dtype, len(store.table("b"))) == ("float32", 0)


def test_an_abandoned_save_does_not_take_a_table_with_the_same_id(embedded):
    with embedded.open() as store:
        start = store.checkpoint()
        train(store, "a")
        save(store, {}, tag="best")
        store.restore(start)
    with embedded.open() as other:
        train(other, "b")
    store = embedded.open()
    with refused(store, embank.ConflictError, "'b'"):
        load(store, "best")


def test_jobs_that_share_a_frozen_table_find_their_own_saves(job):
    with job("frozen") as store:
        train(store, "frozen")
    for name in "ab":
        with job("frozen") as store:
            train(store, name)
            save(store, {"job": name})
    assert [read_state(job(name, "frozen"))["job"] for name in "ab"] == ["a", "b"]
    assert load(job("new", "frozen")) is None


def test_a_client_without_tables_must_say_which_job_it_is(job, served, follow):
    for name in "ab":
        with job() as store:
            train(store, name)
            save(store, {"job": name}, tag=name)
    with refused(job(), embank.ConflictError, "not clear which save"):
        load(job())
    folder = served.path / "checkpoints"
    for source in job(), job("a", "b"), folder, follow(folder).store:
        with pytest.raises(embank.ConflictError, match=r"table 'b'.*table 'a'.*`which`"):
            read_state(source)
        assert read_state(source, "a") == {"job": "a"}
    assert load(job(), "b") == {"job": "b"}


def test_another_jobs_later_save_outlasts_a_load(job):
    first, second = job("a"), job("b")
    train(first, "a")
    train(second, "b")
    save(first, {"job": "a"})
    train(first, "a")
    save(second, {"job": "b"})
    assert load(first) == {"job": "a"}
    assert load(second) == {"job": "b"}
    assert steps(second) == {"a": 1, "b": 1}


def test_a_job_that_added_a_table_keeps_it_through_crashes(job):
    with job() as store:
        train(store, "a")
        save(store, {"step": 1})
    for _ in range(2):
        with job() as store:
            model = [Embedding(store, name, 2, optimizer=SGD) for name in ("a", "added")]
            assert load(store) == {"step": 1}
            assert steps(store) == {"a": 1, "added": 0}
            step(*model)


def test_a_new_job_with_a_frozen_layer_on_anothers_table_has_no_save(job):
    with job() as store:
        train(store, "a")
        save(store, {"job": "a"})
        train(store, "a")
    with job() as store:
        model = Embedding(store, "a", 2).requires_grad_(False), Embedding(store, "b", 2)
        assert load(store) is None
        save(store, {"job": "b"})
        step(*model)
        assert steps(store) == {"a": 2, "b": 1}
    for name in "ab":
        evaluator = job()
        evaluator.table(name)
        assert read_state(evaluator) == {"job": name}


def test_a_job_that_may_only_read_anothers_table_must_say_what_it_wants(job):
    with job() as store:
        train(store, "a")
        written = save(store, {"job": "a"})
        train(store, "a")
    store = job("a", "b")
    for call in load, read_state:
        with refused(store, embank.ConflictError, "not clear which save"):
            call(store)
    save(store, {"job": "b"})
    assert find_save(job("a")) == written
    assert load(store) == {"job": "b"}


def test_a_job_keeps_its_save_however_many_jobs_read_its_table(job):
    with job() as store:
        train(store, "a")
        written = save(store, {}, full=True)
    for number in range(6):
        with job("a") as store:
            train(store, f"head{number}")
            save(store, {}, full=True)
            train(store, f"further{number}")
            save(store, {}, full=True)
    assert find_save(job("a")) == written


def test_a_job_that_reads_anothers_table_does_not_take_its_steps_back(job):
    with job() as trainer:
        train(trainer, "a")
        save(trainer, {"job": "a"})
        with job("a") as reader:
            train(reader, "b")
            save(reader, {"job": "b"})
        train(trainer, "a")
    store = job("a", "b")
    with refused(store, embank.ConflictError, "table 'a' .changed"):
        load(store)


def test_a_job_that_loads_first_resumes_whichever_tables_each_run_uses(job):
    for run, names in enumerate(["ab", "ac", "a", "ad", "a"]):
        with job() as store:
            assert load(store) == ({"run": run - 1} if run else None)
            train(store, *names)
            save(store, {"run": run})
            train(store, "b")


def test_a_rename_between_two_saves_makes_no_second_job(job, served):
    with job() as store:
        train(store, "a", "old")
        save(store, {"step": 1})
        store.rename_table("old", "new")
        train(store, "a", "new")
        save(store, {"step": 2})
    assert load(job()) == read_state(served.path) == {"step": 2}


def test_a_job_that_renamed_a_table_finds_it_under_the_new_name(job):
    with job() as store:
        train(store, "old")
        save(store, {"step": 1})
        train(store, "old")
        store.rename_table("old", "new")
    store = job("new")
    assert load(store) == {"step": 1}
    assert steps(store) == {"new": 1}


@pytest.mark.parametrize("way", ["create_table", "alter"])
def test_a_job_that_changed_its_optimizer_keeps_the_new_one(job, way):
    adam = embank.Adam(lr=0.5)
    with job() as store:
        train(store, "a")
        save(store, {"step": 1})
        if way == "create_table":
            store.table("a").alter(optimizer=adam)
    store = job()
    if way == "create_table":
        store.create_table("a", 2, optimizer=adam)
    else:
        store.table("a").alter(optimizer=adam)
    with pytest.warns(UserWarning, match="altered again"):
        assert load(store) == {"step": 1}
    assert store.table("a").spec.optimizer == adam


def test_a_pickled_store_knows_its_tables(job):
    for name in "ab":
        with job() as store:
            train(store, name)
            save(store, {"job": name})
    with pickle.loads(pickle.dumps(job("a"))) as copy:
        assert read_state(copy) == {"job": "a"}


def test_a_crash_before_the_first_save_stops_the_next_run(directory):
    train(directory.open(), "a")
    directory.crash()
    store = directory.open()
    assert load(store) is None  # It cannot know yet which tables are this job's.
    layer = Embedding(store, "a", 2)
    for go_on in lambda: step(layer), lambda: store.table("a").push([1], ones(1, 2)):
        with refused(store, embank.ConflictError, "drop_table.*force=True"):
            go_on()
    with refused(store, embank.ConflictError, "table 'a'"):
        load(store)
    assert load(store, force=True) is None
    train(store, "a")
    assert steps(store) == {"a": 2}


def test_a_frozen_layer_may_read_a_table_that_was_trained_without_saves(job):
    with job() as store:
        train(store, "a")
    store = job()
    model = Embedding(store, "a", 2).requires_grad_(False), Embedding(store, "b", 2)
    assert load(store) is None
    step(*model)
    with refused(store, embank.ConflictError, "pushed to table 'a'"):
        step(model[0].requires_grad_())


@pytest.mark.long
@pytest.mark.parametrize("has_saved", [False, True])
def test_a_restart_outwaits_its_earlier_run_on_a_host_that_has_vanished(job, served, has_saved):
    earlier = job("a", transport="tcp")
    if has_saved:
        save(earlier, {"step": 0})
    train(earlier, "a")
    go_silent(int(served.address.split(":")[1]))
    if has_saved:
        assert load(job("a")) == {"step": 0}
    else:
        with pytest.raises(embank.ConflictError, match="an earlier run has pushed"):
            load(job("a"))


def test_rows_that_were_put_there_on_purpose_stop_nothing(embedded, tmp_path):
    with embank.open(tmp_path / "source") as source:
        train(source, "restored", "loaded")
        written = source.checkpoint()
    with embedded.open(restore=written) as store:
        store.drop_table("loaded")
        store.load(written, "loaded")
        exact_table(store, "assigned").assign([1], ones(1, 2))
    with embedded.open() as store:
        assert steps(store) == {"restored": 1, "loaded": 1, "assigned": 0}
        assert load(store) is None
        train(store, "restored")
    store = embedded.open()
    steps(store)
    with refused(store, embank.ConflictError, "pushed to table 'restored'. "):
        load(store)


def test_a_worker_that_starts_late_joins_the_others(job):
    train(job(), "a", "b")
    assert load(job("a", "b")) is None


def test_a_rollback_before_the_first_save_stops_the_run(served):
    config = settings(storage={"durability": "checkpoint"})
    store = served.open(config)
    train(store, "a")
    served.crash()
    served.open(config)
    with pytest.raises(embank.ConflictError, match="lost some of this job's pushes"):
        load(store)
    exact_table(store, "a")
    assert load(store) is None


def test_read_state_takes_every_kind_of_source(served, follow):
    store = served.open()
    assert read_state(store) is None
    train(store, "a")
    best = save(store, {"w": torch.ones(1)}, tag="best", full=True)
    train(store, "a")
    newest = save(store, {"w": torch.zeros(1)})
    train(store, "a")
    plain = store.checkpoint()
    train(store, "a")  # The log is ahead.
    follower = follow(served.path / "checkpoints").store
    for source in store, follower, served.path, str(served.path / "checkpoints"):
        assert read_state(source) == {"w": 0}
        assert read_state(source, "best") == {"w": 1}
        assert find_save(source) == newest
    with store.at("best") as view:
        for source in best, best.path, view, view:
            assert read_state(source) == {"w": 1}
    for arguments in (plain,), (plain.path,), (store, plain):
        with pytest.raises(embank.NotFoundError, match="holds no state"):
            read_state(*arguments)
    assert steps(store) == {"a": 4}
