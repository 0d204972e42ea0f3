"""An option that create_table does not state is not compared."""

import json
import warnings

import pytest

import embank
from checks import ones, refused
from embank._table_store import TableStore
from guards import READ_TOKEN, TOKEN, with_tokens
from imported_table import build

OPTIONS = {
    "optimizer": embank.Adam(lr=0.5, eps=0.25),
    "initializer": embank.Normal(0, 2),
    "seed": 3,
    "dtype": "bfloat16",
    "combiner": "sum",
    "vocabulary_size": 100,
    "admit_after": 2,
    "max_pending": 4096,
    "ttl_steps": 50,
    "max_rows": 5000,
}
CONFIG = '[tables.t]\ndim = 4\ninitializer = "zeros"\noptimizer = {kind = "sgd", lr = 0.5}\n'


def assert_takes_it_as_it_is(store):
    version = store.version
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for options in {}, {"optimizer": "adam", "initializer": "normal"}, {"max_rows": None}:
            assert store.create_table("t", 4, **options).lr == 0.5
    for options in {"dtype": "float32"}, {"optimizer": "sgd"}, {"optimizer": embank.Adam(0.5)}:
        with pytest.raises(embank.InvalidArgumentError, match=r"another spec.*table\.alter"):
            store.create_table("t", 4, **options)
    with pytest.raises(embank.InvalidArgumentError, match=r"dim is 4, not 5$"):
        store.create_table("t", 5)
    assert store.version == version


def test_a_store_compares_only_what_is_stated(shared_store):
    shared_store.create_table("t", 4, **OPTIONS)
    assert_takes_it_as_it_is(shared_store)


def test_so_does_a_node_for_a_read_only_token(tmp_path, serve, connect):
    node = serve(with_tokens(tmp_path))
    connect(node, token=TOKEN).create_table("t", 4, **OPTIONS)
    assert_takes_it_as_it_is(connect(node, token=READ_TOKEN))


def test_so_do_a_follower_and_a_checkpoint(embedded, follow):
    store = embedded.open()
    store.create_table("t", 4, **OPTIONS)
    assert_takes_it_as_it_is(follow(store.checkpoint().path).store)
    assert_takes_it_as_it_is(TableStore(store.at()._reader._handle))


@pytest.mark.parametrize("size", [1, 3])
def test_a_stock_client_states_the_keys_that_it_sends(size, new_cluster, connect, dial):
    nodes = new_cluster(size)
    connect(nodes).create_table("t", 4, **OPTIONS)
    client = dial(nodes)
    for more in {}, {"dtype": None}, {"optimizer": {"kind": "adam", "eps": 0.25}}:
        assert not client.ok("createTable", table="t", spec=json.dumps({"dim": 4} | more))[
            "applied"
        ]
    for more in {"max_rows": None}, {"optimizer": {"kind": "adam", "eps": 0.5}}:
        client.refused("createTable", table="t", spec=json.dumps({"dim": 4} | more))


def test_a_configured_lr_holds_and_a_stated_one_stays(new_store):
    store = new_store(CONFIG)
    table = store.create_table("t", 4)
    table.push([1], ones(1, 4))
    store.create_table("t", 4, optimizer=embank.SGD(2))
    store.create_table("t", 4, optimizer="sgd").push([2], ones(1, 4))
    store.create_table("t", 4).push([3], ones(1, 4))
    assert table.pull([1, 2, 3])[:, 0].tolist() == [-0.5, -2, -2]


def test_an_imported_table_stays_imported_until_something_else_is_stated(tmp_path):
    with embank.open(tmp_path / "data", restore=build(tmp_path / "imported")) as store:
        version = store.version
        assert store.create_table("t", 4).spec.imported
        assert store.version == version
        assert not store.create_table("t", 4, optimizer="adagrad").spec.imported


def test_a_configuration_states_only_the_keys_that_it_has(embedded):
    embedded.open().create_table("t", 4, **OPTIONS)
    embedded.stop()
    assert_takes_it_as_it_is(embedded.open("[tables.t]\ndim = 4"))
    embedded.stop()
    with pytest.raises(embank.InvalidArgumentError, match=r"optimizer\.kind"):
        embedded.open(CONFIG)


def test_an_embedded_store_opens_although_its_configuration_was_overruled(embedded):
    embedded.open(CONFIG).table("t").alter(optimizer="adam")
    embedded.stop()
    with pytest.warns(UserWarning, match=r"'t' stays as it is stored.*optimizer.kind"):
        store = embedded.open(CONFIG)
    assert store.table("t").spec.optimizer == embank.Adam()
    with refused(store, match=r"optimizer\.kind"):
        store.create_table("t", 4, optimizer="sgd")


@pytest.mark.parametrize("size", [1, 3])
def test_nodes_start_although_their_configuration_was_overruled(size, new_cluster, connect):
    nodes = new_cluster(size, CONFIG, durable=True)
    connect(nodes).table("t").alter(optimizer="adam")
    nodes.kill()
    assert connect(nodes.start()).table("t").spec.optimizer == embank.Adam()
    assert any("'t' stays as it is stored" in node.stderr() for node in nodes.nodes)
