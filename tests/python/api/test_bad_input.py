"""Bad input is refused whole, with an error that names the table and the cause."""

import builtins

import numpy as np
import pytest

import embank
from checks import INT64_MIN, floats, ones, refused

DIM, VOCABULARY = 3, 100


@pytest.fixture
def store(shared_store):
    """`films` gets the bad input. Tables on both sides of it and a parameter get good input."""
    for name in "actors", "films", "users":
        table = shared_store.create_table(
            name, DIM, optimizer=embank.Adam(), vocabulary_size=VOCABULARY, shards=3
        )
        table.push([1, 2], ones(2, DIM))
    shared_store.init_dense({"w": ones(2)})
    return shared_store


@pytest.fixture
def films(store):
    return store.table("films")


def push_among_others(store, entry, name="films", **options):
    good = ([1, 7], ones(2, DIM))
    return store.push({"actors": good, name: entry, "users": good}, dense={"w": ones(2)}, **options)


def assert_all_refused(store, cause, calls):
    for call in calls:
        with refused(store, match=f"(?i){cause}") as caught:
            call()
        assert "films" in str(caught.value)


def ending_in(value, dtype=np.float32):
    values = np.ones((2, DIM), dtype)
    values[-1, -1] = value
    return values


BAD_IDS = {
    "float list": ([1.0, 2.0], "int|float"),
    "float array": (np.array([1.0, 2.0]), "int|float"),
    "one float": ([1, 2.5], "int|float"),
    "float beside a huge id": ([2**63, 2.0], "int|float"),
    "booleans": (np.array([True, False]), "int|bool"),
    "strings": (["1", "2"], "int|str"),
    "none": ([1, None], "int|none"),
    "ragged": ([[1], [2, 3]], "shape|int|length|ragged"),
    "above 64 bits": ([1, 2**64], "64"),
    "below 64 bits": ([1, INT64_MIN - 1], "64"),
    "at the vocabulary size": ([1, VOCABULARY], "^(?=.*100).*vocabulary"),
    "negative": ([1, -7], "^(?=.*-7).*vocabulary"),
    "valid in 32 bits": ([1, 2**32 + 1], "^(?=.*4294967297).*vocabulary"),
    "uint64": (np.array([1, 2**63], np.uint64), "vocabulary"),
}


@pytest.mark.parametrize("case", BAD_IDS)
def test_bad_ids(store, films, case):
    ids, cause = BAD_IDS[case]
    calls = [
        lambda: films.pull(ids),
        lambda: films.retrieve(ids),
        lambda: films.contains(ids),
        lambda: films.remove(ids),
        lambda: films.assign(ids, ones(2, DIM)),
        lambda: films.push(ids, ones(2, DIM)),
        lambda: store.pull({"users": [1], "films": ids}),
        lambda: store.pull({"films": embank.Bags(ids, [0, 2])}),
        lambda: push_among_others(store, (ids, ones(2, DIM))),
        lambda: push_among_others(store, (ids, ones(2, DIM)), wait=False),
        lambda: push_among_others(store, (embank.Bags(ids, [0, 2]), ones(1, DIM))),
    ]
    assert_all_refused(store, cause, calls)


def test_the_ends_of_the_vocabulary_are_inside(films):
    films.push([0, VOCABULARY - 1], ones(2, DIM))
    assert films.contains([0, VOCABULARY - 1]).all()


NOT_FINITE = "nan|inf|finite"
BAD_VALUES = {
    "too few rows": (ones(1, DIM), "shape"),
    "too many rows": (ones(3, DIM), "shape"),
    "no rows": (ones(0, DIM), "shape"),
    "too narrow": (ones(2, DIM - 1), "shape|dim"),
    "too wide": (ones(2, DIM + 1), "shape|dim"),
    "one column": (ones(2, 1), "shape|dim"),
    "transposed": (ones(DIM, 2), "shape|dim"),
    "flat": (ones(2 * DIM), "shape"),
    "scalar": (1.0, "shape"),
    "ragged": ([[1.0] * DIM, [1.0]], "shape|number|ragged"),
    "none": (None, "shape|number|none|type"),
    "strings": (np.full((2, DIM), "1"), "number|float|type"),
    "complex": (np.ones((2, DIM), np.complex64), "number|float|type|complex"),
    "nan": (ending_in(np.nan), NOT_FINITE),
    "infinity": (ending_in(np.inf), NOT_FINITE),
    "minus infinity": (ending_in(-np.inf), NOT_FINITE),
    "too large for float32": (ending_in(1e300, np.float64), NOT_FINITE),
}


@pytest.mark.parametrize("case", BAD_VALUES)
def test_bad_gradients_and_rows(store, films, case):
    values, cause = BAD_VALUES[case]
    ids = [1, 9]
    calls = [
        lambda: films.push(ids, values),
        lambda: films.assign(ids, values, steps=50),
        lambda: push_among_others(store, (ids, values)),
        lambda: push_among_others(store, (ids, values), wait=False),
        lambda: push_among_others(store, [(ids, ones(2, DIM)), (ids, values)]),
        lambda: push_among_others(store, (embank.Bags([1, 2, 9], [0, 2, 3]), values)),
    ]
    if values is not None:
        calls.append(lambda: films.assign(ids, ones(2, DIM), {"m": ones(2, DIM), "v": values}))
    assert_all_refused(store, cause, calls)


@pytest.mark.parametrize("dim", [1, 7, 16, 37])
def test_a_nan_is_found_at_any_place(shared_store, dim):
    table = shared_store.create_table("films", dim)
    version = shared_store.version
    for place in range(3 * dim):
        grads = ones(3, dim)
        grads.flat[place] = np.nan
        with pytest.raises(embank.InvalidArgumentError, match="films"):
            table.push([1, 2, 1], grads)
    assert (shared_store.version, table.steps, len(table)) == (version, 0, 0)


def test_gradients_that_overflow_on_the_way_to_their_row(store, films):
    huge = 3e38 * ones(2, DIM)
    weighted = embank.Bags([1], [0, 1], [10.0], "sum")
    calls = [
        lambda: films.push([1, 1], huge),
        lambda: push_among_others(store, [([1, 2], huge), ([2, 3], huge)]),
        lambda: push_among_others(store, (weighted, huge[:1])),
    ]
    assert_all_refused(store, NOT_FINITE, calls)


def test_a_nan_in_the_gradient_of_an_empty_bag(store):
    entry = (embank.Bags([1], [0, 1, 1]), ending_in(np.nan))
    assert_all_refused(store, NOT_FINITE, [lambda: push_among_others(store, entry)])


BAD_BAGS = {
    "no offsets": (dict(offsets=[]), "offsets"),
    "not from zero": (dict(offsets=[1, 2, 3]), "offsets"),
    "ends early": (dict(offsets=[0, 1, 2]), "offsets"),
    "ends late": (dict(offsets=[0, 1, 4]), "offsets"),
    "goes back": (dict(offsets=[0, 5, 3]), "offsets"),
    "negative": (dict(offsets=[0, -1, 3]), "offsets"),
    "valid in 32 bits": (dict(offsets=[0, 2**32 + 1, 3]), "offsets"),
    "floats": (dict(offsets=[0.0, 1.0, 3.0]), "offsets"),
    "matrix": (dict(offsets=[[0, 1, 3]]), "offsets"),
    "few weights": (dict(weights=[1.0, 1.0]), "weight"),
    "many weights": (dict(weights=[1.0] * 4), "weight"),
    "no weights": (dict(weights=[]), "weight"),
    "nan weight": (dict(weights=[1.0, 1.0, np.nan]), "weight"),
    "infinite weight": (dict(weights=[np.inf, 1.0, 1.0]), "weight"),
    "combiner": (dict(combiner="max"), "combiner"),
}


@pytest.mark.parametrize("case", BAD_BAGS)
def test_bad_bags(store, case):
    change, cause = BAD_BAGS[case]
    arguments = dict(ids=[1, 2, 3], offsets=[0, 1, 3]) | change
    calls = [
        lambda: store.pull({"users": [1], "films": embank.Bags(**arguments)}),
        lambda: push_among_others(store, (embank.Bags(**arguments), ones(2, DIM))),
    ]
    assert_all_refused(store, cause, calls)


@pytest.mark.parametrize("lr", [-0.1, float("nan"), float("inf"), 1e300, "fast"], ids=str)
def test_bad_lr(store, films, lr):
    entry = ([1], ones(1, DIM))
    calls = [
        lambda: films.push(*entry, lr=lr),
        lambda: push_among_others(store, entry, lr={"films": lr}),
    ]
    assert_all_refused(store, "lr", calls)
    with refused(store, match="lr"):
        push_among_others(store, entry, lr={None: lr})


def test_bad_assign_options(store, films):
    row = ones(1, DIM)
    assert_all_refused(store, "momentum", [lambda: films.assign([1], row, {"momentum": row})])
    assert_all_refused(store, "steps", [lambda: films.assign([1], row, steps=-1)])


@pytest.mark.parametrize(
    "entry",
    [None, ones(2, DIM), ([1],), ([1], ones(1, DIM), 0.1), [1, 2], embank.Bags([1], [0, 1])],
    ids=["none", "gradients alone", "one of a pair", "triple", "ids alone", "bags alone"],
)
def test_an_entry_that_is_no_pair(store, entry):
    with refused(store, match="films"):
        push_among_others(store, entry)


def test_bad_versions(store):
    entry = ([1], ones(1, DIM))
    for version in -1, store.version + 1, 2**64, 1.5:
        with refused(store, match="base_version"):
            push_among_others(store, entry, base_version=version)
    with refused(store, match="min_version"):
        store.pull({"films": [1]}, min_version="newest")


def test_unknown_table(store):
    for call in [
        lambda: store.table("flims"),
        lambda: store.drop_table("flims"),
        lambda: store.pull({"users": [1], "flims": [1]}),
        lambda: store.pull({"flims": []}),
        lambda: push_among_others(store, ([1], ones(1, DIM)), "flims"),
        lambda: push_among_others(store, ([], ones(0, DIM)), "flims"),
    ]:
        with refused(store, embank.NotFoundError, "flims"):
            call()


def test_unknown_keyword(store, films):
    for call in [
        lambda: films.pull([1], typo=1),
        lambda: films.push([1], ones(1, DIM), typo=1),
        lambda: films.assign([1], ones(1, DIM), typo=1),
        lambda: store.pull({"films": [1]}, typo=1),
        lambda: push_among_others(store, ([1], ones(1, DIM)), typo=1),
        lambda: embank.Bags([1], [0, 1], typo=1),
    ]:
        with refused(store, TypeError, "typo"):
            call()


def test_a_refused_push_leaves_no_trace_in_later_ones(store, films):
    version = store.version
    with pytest.raises(embank.InvalidArgumentError):
        push_among_others(store, ([1], floats([[0, 0, np.nan]])))
    assert store.push({"actors": ([1], ones(1, DIM)), "films": ([1], ones(1, DIM))}) == version + 1
    assert not store.table("actors").contains([7]).any()
    assert (store.table("actors").steps, films.steps) == (2, 2)


@pytest.mark.parametrize(
    ("name", "builtin"),
    [
        ("InvalidArgumentError", ValueError),
        ("NotFoundError", KeyError),
        ("TimeoutError", builtins.TimeoutError),
        ("StalePushError", Exception),
        ("OutOfCapacityError", Exception),
        ("UnavailableError", Exception),
        ("RolledBackError", Exception),
        ("CorruptCheckpointError", Exception),
        ("UnauthorizedError", Exception),
    ],
)
def test_error_classes(name, builtin):
    assert issubclass(getattr(embank, name), embank.Error)
    assert issubclass(getattr(embank, name), builtin)
