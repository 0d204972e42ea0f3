"""The update rules against values from PyTorch, TensorFlow and FBGEMM; defaults; slots."""

import numpy as np
import pytest

import embank
from checks import OPTIMIZERS, assert_close, assert_same_bits, contents, floats, noise, ones
from support import reference_cases

CASES = reference_cases("optimizers")
KINDS = {
    "sgd": embank.SGD,
    "adagrad": embank.Adagrad,
    "rowwise_adagrad": embank.RowwiseAdagrad,
    "adam": embank.Adam,
    "ftrl": embank.Ftrl,
}
DIMS = [1, 3, 7, 17, 33, 100, 16_383, 16_384]


def optimizer_of(case):
    options = dict(case["optimizer"])
    return KINDS[options.pop("kind")](**options)


def check_case(store, case, dim):
    """Runs a case with its columns repeated to fill `dim`."""

    def widen(values):
        return floats(values)[:, np.arange(dim) % case["dim"]]

    table = store.create_table(f"{case['name']}/{dim}", dim, optimizer=optimizer_of(case))
    table.assign(case["ids"], widen(case["initial"]))
    for step in case["steps"]:
        table.push(step["ids"], widen(step["grads"]), lr=step.get("lr"))

    got, expected = table.retrieve(case["ids"]), case["expected"]
    assert table.steps == len(case["steps"])
    assert_close(got.rows, widen(expected["rows"]))
    assert got.slots.keys() == expected["slots"].keys()
    rowwise = case["optimizer"]["kind"] == "rowwise_adagrad"
    for name, values in expected["slots"].items():
        assert_close(got.slots[name], values if rowwise else widen(values))


@pytest.mark.parametrize("name", CASES)
def test_reference_case(shared_store, name):
    check_case(shared_store, CASES[name], CASES[name]["dim"])


@pytest.mark.parametrize("dim", DIMS)
def test_every_column_follows_the_rule_at_any_dim(shared_store, dim):
    for case in CASES.values():
        if case["optimizer"]["kind"] != "rowwise_adagrad":
            check_case(shared_store, case, dim)


@pytest.mark.parametrize("dim", DIMS)
def test_rowwise_adagrad_averages_over_the_whole_row(shared_store, dim):
    optimizer = embank.RowwiseAdagrad(lr=0.5, eps=0.1, initial_accumulator=0.25)
    table = shared_store.create_table("t", dim, optimizer=optimizer, initializer=embank.Ones())
    grads = noise(dim, 3, dim)
    table.push([4, 5, 6], grads)

    accumulator = 0.25 + np.mean(np.float64(grads) ** 2, axis=1, keepdims=True)
    got = table.retrieve([4, 5, 6])
    assert_close(got.slots["accumulator"], accumulator)
    assert_close(got.rows, 1 - 0.5 * grads / (np.sqrt(accumulator) + 0.1))


@pytest.mark.parametrize(
    ("kind", "given", "defaults"),
    [
        ("sgd", {}, dict(lr=0.01, momentum=0, nesterov=False, weight_decay=0)),
        ("sgd", dict(momentum=0.5), dict(nesterov=False, flavor="torch")),
        ("sgd", dict(flavor="tensorflow"), dict(lr=0.01, momentum=0)),
        ("adagrad", {}, dict(lr=0.01, initial_accumulator=0, eps=1e-10, weight_decay=0)),
        ("adagrad", dict(flavor="tensorflow"), dict(lr=0.001, initial_accumulator=0.1, eps=1e-7)),
        ("rowwise_adagrad", {}, dict(lr=0.01, initial_accumulator=0, eps=1e-8)),
        ("adam", {}, dict(lr=0.001, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, amsgrad=False)),
        ("ftrl", {}, dict(lr=0.001, lr_power=-0.5, initial_accumulator=0.1)),
        ("ftrl", {}, dict(l1=0, l2=0, l2_shrinkage=0, beta=0)),
    ],
)
def test_defaults(shared_store, kind, given, defaults):
    # Gradients of many sizes, so that any eps shows.
    scales = floats(10.0 ** -np.arange(12))[:, None]
    results = []
    for name, options in ("bare", given), ("spelled out", given | defaults):
        table = shared_store.create_table(name, 8, optimizer=KINDS[kind](**options), seed=1)
        for step in range(3):
            table.push(np.arange(12), noise(step, 12, 8) * scales)
        results.append(contents(table))
    assert results[0] == results[1]


def test_the_default_optimizer_is_plain_sgd(shared_store):
    table = shared_store.create_table("t", 2, initializer=embank.Zeros())
    table.push([1], floats([[100, -300]]))
    assert_close(table.pull([1]), [[-1, 3]])
    assert table.retrieve([1]).slots == {}


@pytest.mark.parametrize(
    ("optimizer", "slots"),
    [
        (embank.SGD(), {}),
        (embank.SGD(momentum=0.9), {"momentum": [0, 0, 0]}),
        (embank.Adagrad(), {"accumulator": [0, 0, 0]}),
        (embank.Adagrad(flavor="tensorflow"), {"accumulator": [0.1] * 3}),
        (embank.Adagrad(initial_accumulator=0.5), {"accumulator": [0.5] * 3}),
        (embank.RowwiseAdagrad(), {"accumulator": [0]}),
        (embank.Adam(), {"m": [0, 0, 0], "v": [0, 0, 0]}),
        (embank.Adam(amsgrad=True), {"m": [0, 0, 0], "v": [0, 0, 0], "vmax": [0, 0, 0]}),
        (embank.Ftrl(), {"accumulator": [0.1] * 3, "linear": [0, 0, 0]}),
        (embank.Adam(slot_initial={"v": 2}), {"m": [0, 0, 0], "v": [2, 2, 2]}),
        (embank.RowwiseAdagrad(slot_initial={"accumulator": 3.0}), {"accumulator": [3]}),
        (
            embank.Ftrl(slot_initial={"accumulator": embank.Zeros(), "linear": embank.Ones()}),
            {"accumulator": [0, 0, 0], "linear": [1, 1, 1]},
        ),
    ],
)
def test_slots_of_an_untouched_id(shared_store, optimizer, slots):
    table = shared_store.create_table("t", 3, optimizer=optimizer)
    table.push([1], ones(1, 3))
    got = table.retrieve([2]).slots
    assert got.keys() == slots.keys()
    for name, row in slots.items():
        assert_same_bits(got[name], floats([row]))
    assert len(table) == 1


def test_the_first_update_starts_from_a_random_slot_initial(shared_store):
    optimizer = embank.Adagrad(lr=1.0, slot_initial={"accumulator": embank.Uniform(1, 2)})
    table = shared_store.create_table("t", 16, optimizer=optimizer)
    ids = np.arange(500)
    before = table.retrieve(ids)
    initial = before.slots["accumulator"]
    assert 1 <= initial.min() < 1.01
    assert 1.99 < initial.max() <= 2
    assert abs(np.corrcoef(initial.ravel(), before.rows.ravel())[0, 1]) < 0.1

    table.push(ids, ones(500, 16))
    after = table.retrieve(ids)
    assert_close(after.slots["accumulator"], initial + 1)
    assert_close(after.rows, before.rows - 1 / np.sqrt(initial + 1))


@pytest.mark.parametrize(
    ("slot_initial", "cause"),
    [({"acumulator": 1.0}, "acumulator"), ({"accumulator": ones(10, 2)}, "accumulator|slot")],
    ids=["unknown slot", "finished tensor"],
)
def test_bad_slot_initial_is_refused(shared_store, slot_initial, cause):
    with pytest.raises((embank.InvalidArgumentError, TypeError), match=cause):
        shared_store.create_table("t", 2, optimizer=embank.Adagrad(slot_initial=slot_initial))
    assert shared_store.tables() == []


@pytest.mark.parametrize("kind", KINDS)
def test_unknown_option_is_refused_by_name(kind):
    with pytest.raises(TypeError, match="learning_rate"):
        KINDS[kind](learning_rate=0.1)


@pytest.mark.parametrize(
    ("kind", "option", "value"),
    [
        ("sgd", "lr", -0.1),
        ("sgd", "lr", float("nan")),
        ("sgd", "momentum", float("inf")),
        ("sgd", "flavor", "jax"),
        ("adagrad", "initial_accumulator", -1.0),
        ("adagrad", "eps", -1.0),
        ("adam", "betas", (1.0, 0.999)),
        ("adam", "betas", (0.9,)),
        ("ftrl", "l1", -1.0),
    ],
)
def test_senseless_option_is_refused_by_name(shared_store, kind, option, value):
    with pytest.raises(embank.InvalidArgumentError, match=option):
        shared_store.create_table("t", 2, optimizer=KINDS[kind](**{option: value}))
    assert shared_store.tables() == []


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_zero_gradient_on_a_new_row_gives_finite_values(shared_store, name):
    table = shared_store.create_table("t", 5, optimizer=OPTIMIZERS[name])
    table.push([1], np.zeros((1, 5), np.float32))
    got = table.retrieve([1])
    assert len(table) == 1
    assert all(np.isfinite(values).all() for values in [got.rows, *got.slots.values()])


def test_adam_counts_the_steps_of_the_table(shared_store):
    optimizer = embank.Adam(lr=1.0, betas=(0.5, 0.75))
    table = shared_store.create_table("t", 1, optimizer=optimizer, initializer=embank.Zeros())
    other = shared_store.create_table("other", 1)
    for _ in range(2):
        table.push([1], ones(1, 1))
        table.push([], ones(0, 1))
        other.push([1], ones(1, 1))
        table.assign([7], ones(1, 1))
    table.push([2], ones(1, 1))
    assert table.steps == 5
    assert_close(table.pull([2]), [[-np.sqrt(1 - 0.75**5) / (1 - 0.5**5)]])
