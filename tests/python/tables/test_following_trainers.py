"""Tables that state no optimizer and adopt their trainer's, and pushes with hyperparameters."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embank
import imported_table
from checks import assert_same_bits, noise, ones, refused
from data_directory import eventually
from embank._drafts import create_draft, publish
from embank._known_tables import Hyperparameters, Rate, adopt_optimizer, push_at_current_rates

IDS = np.arange(100)  # Enough to reach every node of a cluster.
ADAM = embank.Adam(0.1, betas=(0.5, 0.7), eps=0.01, weight_decay=0.1)


def push(store, optimizer, seed=0, name="t", round_=None, **changes):
    rate = Rate(optimizer.lr, Hyperparameters.of(optimizer)._replace(**changes))
    updates = {name: (IDS, noise(seed, len(IDS), 2))}
    return push_at_current_rates(store, updates, {}, lambda _: {name: rate}, round_)


def trained(store, optimizer=ADAM, name="t"):
    table = store.create_table(name, 2, initializer=1.0)
    adopt_optimizer(store, name, optimizer)
    push(store, optimizer, name=name)
    return table


def assert_same_records(table, twin):
    got, expected = table.retrieve(IDS), twin.retrieve(IDS)
    assert_same_bits(got.rows, expected.rows)
    assert got.slots.keys() == expected.slots.keys()
    for slot, values in expected.slots.items():
        assert_same_bits(got.slots[slot], values)


def following(store):
    return {name for name in store.tables() if store.table(name).spec.follows_trainer}


def test_a_table_follows_until_its_optimizer_is_stated(new_store):
    store = new_store('[tables.file]\ndim = 2\n[tables.own]\ndim = 2\noptimizer = "sgd"')
    store.create_table("stated", 2, optimizer=embank.SGD())
    publish(store, [(create_draft(store, "draft", '{"dim": 2}'), "keep")])
    table = trained(store)
    table.alter(combiner="sum")
    store.rename_table("t", "renamed")
    assert following(store) == {"file", "draft", "renamed"}
    assert store.table("renamed").spec.optimizer == ADAM
    assert store.status()["tables"]["renamed"]["spec"]["follows_trainer"]

    store.table("draft").alter(optimizer=embank.SGD())
    assert store.create_table("file", 2, optimizer=ADAM).spec.optimizer == ADAM
    with refused(store, match="optimizer.kind"):
        store.create_table("renamed", 2, optimizer="adagrad")
    store.table("renamed").alter(optimizer=ADAM)
    assert not following(store)
    version = store.version
    adopt_optimizer(store, "renamed", embank.Adagrad())
    assert (store.table("renamed").spec.optimizer, store.version) == (ADAM, version)


@pytest.mark.parametrize("optimizer", [ADAM, embank.SGD()], ids=["adopted", "stepped"])
def test_create_table_only_compares_once_a_trainer_has_the_table(serve, connect, optimizer):
    node = serve()
    trainer, other = connect(node), connect(node)
    trainer.create_table("t", 2)
    adopt_optimizer(trainer, "t", optimizer)
    if optimizer is not ADAM:
        push(trainer, optimizer)
    version = trainer.version
    with refused(other, match="optimizer.kind"):
        other.create_table("t", 2, optimizer="adagrad")
    other.create_table("t", 2, optimizer=optimizer)
    assert (following(trainer), trainer.version) == ({"t"}, version)


def test_a_new_table_stores_the_lr_that_is_stated(shared_store):
    shared_store.create_table("t", 2)
    shared_store.create_table("t", 2, optimizer=embank.SGD(0.5))
    assert shared_store.status()["tables"]["t"]["spec"]["optimizer"]["lr"] == 0.5


def test_rows_of_another_rule_leave_a_trained_table_its_steps(embedded, shared_store):
    source = embedded.open()
    trained(source, embank.SGD(0.5))
    table = trained(shared_store)
    push(shared_store, ADAM)
    shared_store.load(source.checkpoint())
    assert (table.steps, table.spec.optimizer) == (2, ADAM)
    assert_same_bits(table.pull(IDS), source.table("t").pull(IDS))


@pytest.mark.parametrize("limits", [{}, {"max_rows": 500}], ids=["plain", "capped"])
def test_a_load_gives_a_new_table_its_optimizer_in_the_same_change(embedded, shared_store, limits):
    source = embedded.open()
    expected = trained(source)
    saved = source.checkpoint()
    table = shared_store.create_table("t", 2, initializer=1.0, **limits)
    own = IDS + 50
    table.assign(own, 3 * ones(len(own), 2))
    shared_store.load(saved, ["t"])
    assert (table.steps, table.spec.optimizer, following(shared_store)) == (1, ADAM, {"t"})
    assert_same_records(table, expected)
    rest = table.retrieve(own[50:])
    assert (set(rest.rows.flat), set(rest.slots["v"].flat)) == ({3}, {0})


def test_a_load_that_is_refused_leaves_the_optimizer(embedded, serve, connect):
    source = embedded.open()
    names = ["t", "taken"]
    for name in names:
        trained(source, name=name)
    saved = source.checkpoint()
    node = serve()
    store, trainer = connect(node), connect(node)
    for name in names:
        store.create_table(name, 2, initializer=1.0)
    adopt_optimizer(trainer, "taken", embank.Adagrad())
    with pytest.raises(embank.Error, match="'taken'"):
        store.load(saved)
    assert store.table("t").spec.optimizer == embank.SGD()


def test_a_load_without_slots_leaves_the_optimizer_open(embedded):
    store = embedded.open()
    trained(store)
    store.load(store.checkpoint(), {"t": "rows"}, slots=False)
    assert store.create_table("rows", 2, optimizer="adagrad").spec.optimizer == embank.Adagrad()


def test_slots_stay_until_the_kind_changes_or_a_restart(shared_store):
    store, table = shared_store, trained(shared_store)
    before, version = table.retrieve(IDS), store.version
    adopt_optimizer(store, "t", embank.Adam(0.5, eps=1))
    assert (store.version, table.spec.optimizer) == (version, ADAM)
    adopt_optimizer(store, "t", embank.Adam(amsgrad=True))
    assert_same_bits(table.retrieve(IDS).slots["v"], before.slots["v"])
    assert table.steps == 1

    for optimizer, restart in (embank.Adam(amsgrad=True), True), (embank.Adagrad(), False):
        push(store, ADAM)
        rows = table.pull(IDS)
        adopt_optimizer(store, "t", optimizer, restart)
        version = store.version
        adopt_optimizer(store, "t", optimizer, restart)  # As another rank would.
        after = table.retrieve(IDS)
        assert_same_bits(after.rows, rows)
        assert not any(values.any() for values in after.slots.values())
        assert (table.steps, table.spec.optimizer, store.version) == (0, optimizer, version)


@pytest.mark.parametrize(
    ("stored", "wanted"),
    [
        (embank.Adam(), ADAM),
        (embank.SGD(1, 0.9), embank.SGD(0.1, 0.5, nesterov=True, weight_decay=0.2)),
        (embank.Adagrad(), embank.Adagrad(0.1, eps=0.5, weight_decay=0.2)),
    ],
    ids=["adam", "sgd", "adagrad"],
)
def test_a_pushs_hyperparameters_act_as_stored_ones(shared_store, stored, wanted):
    table = shared_store.create_table("t", 2, optimizer=stored, initializer=1.0)
    twin = shared_store.create_table("twin", 2, optimizer=wanted, initializer=1.0)
    for seed in range(3):
        push(shared_store, wanted, seed)
        twin.push(IDS, noise(seed, len(IDS), 2))
    assert_same_records(table, twin)
    assert table.spec.optimizer == stored


@pytest.mark.parametrize(
    ("optimizer", "option", "value", "words"),
    [
        (embank.SGD(), "momentum", 0.5, "SGD with a momentum"),
        (embank.SGD(), "weight_decay", float("nan"), "weight_decay must be a finite"),
        (embank.Adam(), "beta2", 1.0, "betas must be"),
        (embank.Adam(), "eps", 0.0, "eps must be above 0"),
        (embank.Adagrad(), "scales_eps", True, "is Adam"),
        (embank.Ftrl(), "weight_decay", 0.1, "SGD, Adagrad or Adam"),
    ],
)
def test_bad_hyperparameters_are_refused(shared_store, optimizer, option, value, words):
    shared_store.create_table("t", 2, optimizer=optimizer)
    with refused(shared_store, match=f"table 't'.*{words}"):
        push(shared_store, optimizer, **{option: value})


def test_ranks_adopt_while_a_push_waits_and_must_agree(store):
    table, twin = store.create_table("t", 2, initializer=1.0), trained(store, name="twin")
    adopt_optimizer(store, "t", embank.Adam())
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(push, store, ADAM, round_=(7, 0, 2))
        eventually(lambda: store.status()["waiting_pushes"] == 1)
        adopt_optimizer(store, "t", ADAM)
        eventually(lambda: store.status()["waiting_pushes"] == 1)
        with pytest.raises(embank.InvalidArgumentError, match="ranks 1 and 0 differ in betas"):
            push(store, ADAM, round_=(7, 1, 2), beta1=0.1)
        rate = {"t": Rate(ADAM.lr, Hyperparameters.of(ADAM))}
        nothing = {"t": (IDS[:0], ones(0, 2))}
        assert (
            push_at_current_rates(store, nothing, {}, lambda _: rate, (7, 1, 2)) == first.result()
        )
    assert_same_records(table, twin)


def test_another_job_cannot_take_a_table_that_is_being_trained(serve, connect):
    node = serve()
    first, second = connect(node), connect(node)
    table = first.create_table("t", 2)
    adopt_optimizer(first, "t", ADAM)
    with refused(second, embank.ConflictError, "another job.*is training it"):
        adopt_optimizer(second, "t", embank.Adagrad())
    push(first, ADAM)
    table.alter(combiner="sum")
    adopt_optimizer(second, "t", embank.Adam(0.5))
    for optimizer, restart in (
        (embank.SGD(), False),
        (embank.Adam(amsgrad=True), False),
        (ADAM, True),
    ):
        with refused(second, embank.ConflictError):
            adopt_optimizer(second, "t", optimizer, restart)
    first.close()

    def has_adopted():
        try:
            adopt_optimizer(second, "t", embank.Adagrad())
        except embank.ConflictError:
            return False
        return True

    eventually(has_adopted)
    assert second.table("t").spec.optimizer == embank.Adagrad()


def test_imported_slots_are_kept_or_the_adoption_is_refused(shared_store, tmp_path):
    sums = np.abs(imported_table.ROWS)
    imported_table.build(tmp_path, slots={"accumulator": sums}, steps=5, optimizer="adagrad")
    shared_store.load(tmp_path)
    table = shared_store.table("t")
    with refused(shared_store, match=r"slots \(accumulator\).*would be lost"):
        adopt_optimizer(shared_store, "t", ADAM)
    adopt_optimizer(shared_store, "t", embank.Adagrad(initial_accumulator=0.5))
    assert_same_bits(table.retrieve(imported_table.IDS).slots["accumulator"], sums)
    assert (table.steps, table.spec.follows_trainer) == (5, True)


def test_the_log_and_checkpoints_keep_it_all(served, follow, tmp_path):
    def train(store):
        store.create_table("stated", 2, optimizer="sgd")
        store.create_table("ended", 2)
        store.create_table("ended", 2, optimizer="sgd")
        trained(store)
        adopt_optimizer(store, "t", ADAM, restart=True)
        for seed in range(2):
            push(store, ADAM, seed, beta1=seed / 4, couples_decay=True, scales_eps=True)

    with embank.open() as twin, embank.open() as other:
        train(twin)
        train(served.open())
        served.crash()
        store = served.open()
        saved = store.checkpoint()
        store.table("t").alter(optimizer="sgd")
        store.restore(saved)
        other.create_table("t", 2, initializer=1.0)
        other.load(saved.path)  # Into a table that has yet to adopt, and beside it.
        for each in store, other:
            assert following(each) == {"t"}
            assert_same_records(each.table("t"), twin.table("t"))
    assert following(follow(saved.path).store) == {"t"}
