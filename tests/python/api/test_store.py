"""Opening, connecting and closing."""

import contextlib
import gc
import json
import os
import socket

import pytest

import embank
from checks import SLACK, exact_table, ones, refused, within
from proxy import endpoint


def test_every_call_after_close_is_refused(store):
    with store as entered:
        table = exact_table(entered)
    store.close()
    for call in [
        lambda: store.version,
        store.tables,
        store.status,
        store.pull_dense,
        lambda: store.table("t"),
        lambda: store.create_table("u", 2),
        lambda: store.drop_table("t"),
        lambda: store.pull({"t": [1]}),
        lambda: store.push({"t": ([1], ones(1, 2))}, wait=False),
        lambda: table.pull([1]),
        lambda: table.push([1], ones(1, 2)),
        lambda: list(table.scan()),
        lambda: len(table),
    ]:
        with pytest.raises(embank.InvalidArgumentError, match="closed"):
            call()


def test_many_stores_in_one_process_are_independent():
    with contextlib.ExitStack() as stack:
        stores = [stack.enter_context(embank.open()) for _ in range(20)]
        tables = [exact_table(store, dim=1) for store in stores]
        for value, table in enumerate(tables):
            assert table.assign([1], [[value]]) == 2
        for store in stores[::2]:
            store.close()
        assert [table.pull([1]).item() for table in tables[1::2]] == list(range(1, 20, 2))


@pytest.mark.parametrize("remote", [False, True], ids=["embedded", "remote"])
def test_closed_stores_give_back_their_threads_and_descriptors(shared_node, remote):
    def use_a_store():
        with embank.connect(shared_node.address) if remote else embank.open() as store:
            exact_table(store)
            store.push({"t": ([1], ones(1, 2))}, wait=False)
            store.drop_table("t")
        return store

    def held():
        return len(os.listdir("/proc/self/task")) + len(os.listdir("/proc/self/fd"))

    closed = [use_a_store()]
    before = held()
    closed += [use_a_store() for _ in range(20)]
    assert held() < before + 10


def test_a_table_keeps_its_store_alive():
    table = exact_table(embank.open())
    gc.collect()
    assert table.push([1], ones(1, 2)) == 2


def test_status_is_plain_data(store):
    exact_table(store, "users").push([1, 2, 3], ones(3, 2))
    status = store.status()
    assert json.loads(json.dumps(status)) == status
    assert status["version"] == 2
    assert "users" in json.dumps(status)


def test_version_is_the_newest_that_any_client_committed(serve, connect):
    node = serve()
    reader, writer = connect(node), connect(node)
    assert reader.version == 0
    version = exact_table(writer).push([1], ones(1, 2))
    assert (reader.version, reader.tables()) == (version, ["t"])


def test_connect_tries_each_address_of_a_list(shared_node):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        addresses = [f"127.0.0.1:{deaf.getsockname()[1]}", shared_node.address]
        with embank.connect(addresses, timeout=10) as store:
            assert store.tables() == []


def test_connect_takes_a_host_name(shared_node):
    with embank.connect(shared_node.address.replace("127.0.0.1", "localhost")) as store:
        assert store.tables() == []


@pytest.mark.parametrize(
    ("listens", "error"), [(False, embank.UnavailableError), (True, embank.TimeoutError)]
)
def test_no_node_at_the_address(listens, error):
    with socket.socket() as mute:
        mute.bind(("127.0.0.1", 0))
        if listens:
            mute.listen()
        address = f"127.0.0.1:{mute.getsockname()[1]}"
        with within(0.5 + SLACK), pytest.raises(error, match=address):
            embank.connect(address, timeout=0.5).tables()


def test_a_port_that_is_nearly_right_is_refused(shared_node):
    host, port = endpoint(shared_node.address)
    for address in f"{host}:{port}x", f"{host}:{port + 2**16}":
        with pytest.raises(embank.InvalidArgumentError, match=address):
            embank.connect(address, timeout=0.5)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("timeout", 0),
        ("timeout", -1),
        ("timeout", float("nan")),
        ("rank", -1),
        ("token", 5),
        ("ca_file", "absent.pem"),
    ],
)
def test_bad_connect_option(shared_node, option, value):
    with pytest.raises(embank.InvalidArgumentError, match=option):
        embank.connect(shared_node.address, **{option: value})


@pytest.mark.parametrize("timeout", [1e12, float("inf")])
def test_a_very_long_timeout_does_not_wrap_round(shared_node, timeout):
    with embank.connect(shared_node.address, timeout=timeout) as store:
        assert store.tables() == []
    with embank.open(timeout=timeout) as store:
        assert exact_table(store).push([1], ones(1, 2)) == 2


@pytest.mark.parametrize(
    ("option", "value"), [("shards", 0), ("timeout", -1), ("durability", "forever")]
)
def test_bad_open_option(option, value):
    with pytest.raises(embank.InvalidArgumentError, match=option):
        embank.open(**{option: value})


@pytest.mark.parametrize("durability", ["checkpoint", "log", "fsync"])
def test_a_store_in_memory_promises_no_durability(durability):
    with pytest.raises(embank.InvalidArgumentError, match="needs a directory"):
        embank.open(durability=durability)


def test_open_names_the_fault_in_its_configuration(config_file, tmp_path):
    path = config_file("[training]\nmax_stalenes = 1\n")
    with pytest.raises(embank.InvalidArgumentError, match=f"{path.name}.*2.*max_staleness"):
        embank.open(config=str(path))
    with pytest.raises(embank.Error, match=r"absent\.toml"):
        embank.open(config=tmp_path / "absent.toml")


@pytest.mark.parametrize("call", ["checkpoint", "checkpoints", "restore", "at"])
def test_checkpoints_need_a_directory(shared_store, call):
    assert shared_store.status()["storage"] is None
    with refused(shared_store, match="directory"):
        getattr(shared_store, call)()
