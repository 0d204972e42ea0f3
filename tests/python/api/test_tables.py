"""Creating, finding and dropping tables."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embank
from checks import assert_close, assert_same_bits, exact_table, ones, refused, state

SPEC = dict(
    dim=4,
    optimizer=embank.Adagrad(lr=0.5),
    initializer=embank.Uniform(-1, 1),
    seed=7,
    dtype="float16",
    combiner="sum",
    vocabulary_size=100,
)


@pytest.fixture
def users(shared_store):
    table = shared_store.create_table("users", **SPEC)
    table.push([1, 2], ones(2, 4))
    return table


def test_a_new_store_is_empty_and_each_change_takes_the_next_version(store):
    assert (store.version, store.tables()) == (0, [])
    table = store.create_table("t", 2)
    assert (store.version, store.tables(), len(table), table.steps) == (1, ["t"], 0, 0)
    assert table.push([1], ones(1, 2)) == 2
    assert table.assign([2], ones(1, 2)) == 3
    assert table.remove([1]) == 4
    assert table.steps == 1
    store.drop_table("t")
    assert (store.version, store.tables()) == (5, [])


def test_the_spec_tells_what_was_asked_for(shared_store, users):
    spec = shared_store.table("users").spec
    assert spec == users.spec
    assert (spec.name, spec.dim, spec.seed) == ("users", 4, 7)
    assert (spec.dtype, spec.combiner, spec.vocabulary_size) == ("float16", "sum", 100)
    assert isinstance(spec.optimizer, embank.Adagrad)
    assert spec.optimizer.lr == 0.5
    assert spec.initializer == embank.Uniform(-1, 1)


@pytest.mark.parametrize("extra", [{}, {"shards": 5}, {"device": "cpu"}], ids=str)
def test_creating_it_again_changes_nothing(shared_store, users, extra):
    before = state(shared_store)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        again = shared_store.create_table("users", **SPEC, **extra)
    assert state(shared_store) == before
    assert (len(again), again.num_shards) == (2, users.num_shards)


def test_creating_it_again_with_defaults_gives_no_warning(shared_store):
    shared_store.create_table("t", 3, optimizer=embank.Adam(lr=0.1))
    version = shared_store.version
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        shared_store.create_table("t", 3, optimizer=embank.Adam(lr=0.1))
    assert shared_store.version == version


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"dim": 5}, "dim"),
        ({"dtype": "bfloat16"}, "dtype"),
        ({"combiner": "mean"}, "combiner"),
        ({"vocabulary_size": 101}, "vocabulary_size"),
        ({"optimizer": embank.Adam(lr=0.5)}, "optimizer"),
        ({"optimizer": embank.Adagrad(lr=0.5, eps=0.1)}, "optimizer|eps"),
        ({"optimizer": embank.Adagrad(lr=0.5, slot_initial={"accumulator": 1})}, "optimizer|slot"),
    ],
)
def test_another_spec_is_refused_naming_the_field(shared_store, users, change, field):
    with refused(shared_store, match=field) as caught:
        shared_store.create_table("users", **SPEC | change)
    assert "users" in str(caught.value)


@pytest.mark.parametrize("change", [{"initializer": embank.Zeros()}, {"seed": 8}], ids=str)
def test_another_initializer_or_seed_warns_and_the_stored_one_stays(shared_store, users, change):
    before, untrained = state(shared_store), users.pull([50])
    with pytest.warns(Warning, match=next(iter(change))):
        again = shared_store.create_table("users", **SPEC | change)
    assert state(shared_store) == before
    assert_same_bits(again.pull([50]), untrained)


def test_another_lr_is_used_for_all_pushes_of_the_client(shared_store):
    exact_table(shared_store)
    version = shared_store.version
    table = shared_store.create_table("t", 2, optimizer=embank.SGD(lr=4), initializer="zeros")
    assert shared_store.version == version
    table.push([1], ones(1, 2))
    shared_store.push({"t": ([2], ones(1, 2))})
    shared_store.table("t").push([3], ones(1, 2))
    table.push([4], ones(1, 2), lr=2)
    assert table.pull([1, 2, 3, 4])[:, 0].tolist() == [-4, -4, -4, -2]


def test_another_lr_does_not_reach_other_clients(serve, connect):
    node = serve()
    table = exact_table(connect(node))
    fast = connect(node).create_table("t", 2, optimizer=embank.SGD(lr=4), initializer="zeros")
    fast.push([1], ones(1, 2))
    table.push([2], ones(1, 2))
    connect(node).table("t").push([3], ones(1, 2))
    assert table.pull([1, 2, 3])[:, 0].tolist() == [-4, -1, -1]


def test_the_lr_of_a_dropped_table_is_forgotten(shared_store):
    exact_table(shared_store)
    shared_store.create_table("t", 2, optimizer=embank.SGD(lr=4), initializer="zeros")
    shared_store.drop_table("t")
    table = exact_table(shared_store)
    table.push([1], ones(1, 2))
    assert table.pull([1]).tolist() == [[-1, -1]]


def test_workers_that_race_to_create_a_table_get_the_same_one(serve, connect):
    node = serve()
    stores = [connect(node) for _ in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda store: exact_table(store).push([1], ones(1, 2)), stores))
    assert stores[0].version == 1 + 6
    assert stores[0].table("t").pull([1]).tolist() == [[-6, -6]]


def test_each_table_has_its_own_optimizer(shared_store):
    sgd = exact_table(shared_store, "sgd")
    adagrad = shared_store.create_table("a", 2, optimizer=embank.Adagrad(lr=1), initializer="zeros")
    shared_store.push({name: ([1], 5 * ones(1, 2)) for name in ["sgd", "a"]})
    assert_close(sgd.pull([1]), [[-5, -5]])
    assert_close(adagrad.pull([1]), [[-1, -1]])


def test_names_are_any_text_of_up_to_255_bytes(shared_store):
    names = ["a", "A", "a ", "a/b", "../a", ".", "dense/kernel:0", 'q"\\\n', "é", "e\u0301"]
    names += ["a\0b", "x" * 255, "映" * 85, "🎬"]
    for value, name in enumerate(names):
        exact_table(shared_store, name, 1).assign([1], [[value]])
    assert sorted(shared_store.tables()) == sorted(names)
    got = shared_store.pull({name: [1] for name in names})
    assert [got[name].item() for name in names] == list(range(len(names)))
    assert isinstance(shared_store.status(), dict)


@pytest.mark.parametrize("name", ["", "x" * 256, "映" * 86, "\ud800"], ids=range(4))
def test_bad_name_is_refused(shared_store, name):
    with refused(shared_store, match="name"):
        shared_store.create_table(name, 2)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("dim", 0),
        ("dim", -1),
        ("dim", 16_385),
        ("dim", 2**32 + 4),
        ("dim", 2.5),
        ("dtype", "float64"),
        ("combiner", "max"),
        ("vocabulary_size", 0),
        ("vocabulary_size", -1),
        ("shards", 0),
        ("shards", -1),
        ("shards", 10**9),
        ("device", "tpu"),
    ],
)
def test_bad_field_is_refused_by_name(shared_store, field, value):
    with refused(shared_store, match=field) as caught:
        shared_store.create_table("users", **{"dim": 2, field: value})
    assert "users" in str(caught.value)


def test_unknown_keyword_is_a_type_error(shared_store):
    with refused(shared_store, TypeError, "vocab_size"):
        shared_store.create_table("t", 2, vocab_size=10)


def test_numpy_integers_serve_as_sizes(shared_store):
    table = shared_store.create_table("t", np.int64(3), vocabulary_size=np.int32(10))
    assert table.pull([0, 9]).shape == (2, 3)


def test_a_dropped_table_is_gone(shared_store, users):
    shared_store.drop_table("users")
    for call in [
        lambda: shared_store.table("users"),
        lambda: shared_store.drop_table("users"),
        lambda: users.pull([1]),
        lambda: users.push([1], ones(1, 4)),
        lambda: users.assign([1], ones(1, 4)),
        lambda: users.retrieve([1]),
        lambda: users.remove([1]),
        lambda: users.contains([1]),
        lambda: list(users.scan()),
        lambda: len(users),
    ]:
        with refused(shared_store, embank.NotFoundError, "users"):
            call()


def test_a_name_can_be_used_again_with_another_spec(shared_store, users):
    shared_store.drop_table("users")
    table = exact_table(shared_store, "users", 3)
    assert (len(table), table.steps) == (0, 0)
    shared_store.push({"users": ([1000], ones(1, 3))})
    assert table.pull([1, 1000]).tolist() == [[0, 0, 0], [-1, -1, -1]]


def test_a_client_follows_a_name_that_another_one_reused(serve, connect):
    node = serve()
    owner, user = connect(node), connect(node)
    exact_table(owner, dim=2, vocabulary_size=10)
    user.push({"t": ([1], ones(1, 2))})
    owner.drop_table("t")
    exact_table(owner, dim=3)
    with refused(owner, (embank.InvalidArgumentError, embank.NotFoundError)):
        user.push({"t": ([1, 2, 3], ones(3, 2))})
    user.push({"t": ([50], ones(1, 3))})
    assert user.pull({"t": [1, 50]})["t"].tolist() == [[0, 0, 0], [-1, -1, -1]]


def test_a_push_by_name_reaches_the_table_that_has_the_name_now(serve, connect):
    node = serve()
    owner, user = connect(node), connect(node)
    exact_table(owner, dim=2, vocabulary_size=10)
    user.push({"t": ([1], ones(1, 2))})
    owner.drop_table("t")
    table = exact_table(owner, dim=3)
    user.push({"t": ([50], ones(1, 3))})
    assert table.pull([50]).tolist() == [[-1, -1, -1]]


@pytest.mark.one_node("it counts the shards of one node")
def test_shards_default_to_the_setting_of_the_store(new_store):
    store = new_store("[[node]]\nshards = 3\n")
    assert store.create_table("a", 2).num_shards == 3
    assert store.create_table("b", 2, shards=7).num_shards == 7
    with embank.open(shards=5) as embedded:
        assert embedded.create_table("a", 2).num_shards == 5


@pytest.mark.one_node("it counts the shards of one node")
def test_tables_from_the_configuration(new_store):
    store = new_store(
        """
        [tables.users]
        dim = 64
        optimizer = { kind = "adagrad", lr = 0.05 }
        initializer = { kind = "normal", std = 0.01 }

        [tables."a/b"]
        dim = 4
        optimizer = { kind = "adam", betas = [0.8, 0.9], amsgrad = true, slot_initial = { v = 1 } }
        initializer = "uniform"
        seed = 7
        dtype = "bfloat16"
        combiner = "sqrtn"
        vocabulary_size = 10
        shards = 3
        """
    )
    assert sorted(store.tables()) == ["a/b", "users"]
    with embank.open() as other:
        users = other.create_table(
            "users", 64, optimizer=embank.Adagrad(lr=0.05), initializer=embank.Normal(std=0.01)
        )
        assert store.table("users").spec == users.spec
        assert_same_bits(store.table("users").pull([1]), users.pull([1]))
    version = store.version
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        table = store.create_table(
            "a/b",
            4,
            optimizer=embank.Adam(betas=(0.8, 0.9), amsgrad=True, slot_initial={"v": 1}),
            initializer="uniform",
            seed=7,
            dtype="bfloat16",
            combiner="sqrtn",
            vocabulary_size=10,
        )
    assert (store.version, table.num_shards) == (version, 3)


def test_a_clients_own_lr_does_not_pass_to_a_table_that_replaces_its_own(serve, connect):
    node = serve()
    store, other = connect(node), connect(node)
    other.create_table("t", 2, optimizer=embank.SGD(lr=0.1))
    assert store.create_table("t", 2, optimizer=embank.SGD(lr=0.5)).lr == 0.5
    other.drop_table("t")
    other.create_table("t", 2, optimizer=embank.Adam(lr=0.001))
    assert store.table("t").lr == 0.001
