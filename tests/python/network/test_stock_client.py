"""A pycapnp client that knows only what `embank schema` prints, and uses none of our code.

Our own client checks its arguments, so these are also the tests of the node's checks.
"""

import json

import numpy as np
import pytest

from checks import contents
from data_directory import settings
from stock_connection import EXACT, float32s, int64s, numbers, part

ONE = part([1], [1, 1])
LIMITS = settings(limits={"max_push_bytes": "1MiB"})

# A node that does not lead its cluster must answer like a node that is alone.
also_on_a_member = pytest.mark.parametrize("node", ["alone", "member"], indirect=True)


@pytest.fixture
def node(request, serve, new_cluster):
    if getattr(request, "param", "alone") == "member":
        return new_cluster(config=LIMITS, durable=True)["b"]
    return serve(LIMITS)


@pytest.fixture
def stock(node, dial):
    """A connection to a store at version 1, with one table."""
    connection = dial(node)
    connection.ok("createTable", table="t", spec=json.dumps(EXACT))
    return connection


@also_on_a_member
def test_create_push_and_pull(stock):
    assert stock.pull([3]) == [0, 0]
    reply = stock.ok("push", tables=[part([3, -1, 3], [[1, 2], [10, 20], [100, 200]])])
    assert (reply["applied"], reply["version"]) == (True, 2)
    assert stock.pull([-1, 3, 4]) == [-10, -20, -101, -202, 0, 0]
    stock.ok("push", tables=[part([4], [1, 1], step={"lr": {"value": 0.5}})])
    assert stock.pull([4]) == [-0.5, -0.5]

    again = stock.ok("createTable", table="t", spec=json.dumps(EXACT))
    assert (again["applied"], again["table"]["steps"], stock.version()) == (False, 2, 3)


@also_on_a_member
def test_counts_and_the_routing_of_a_small_cap(stock):
    spec = json.dumps(EXACT | {"admit_after": 3, "max_rows": 2048})
    table = stock.ok("createTable", table="u", spec=spec)["table"]
    assert table["partitionBits"] == 1

    def counted(ids, counts):
        counts = np.array(counts, "<u4").tobytes()
        return part(ids, np.ones((len(ids), 2)), "u", counts=counts, tableId=table["id"])

    stock.ok("push", tables=[counted([1, 1, 1, 2, 2], [])])
    stock.ok("push", tables=[counted([3, 4, 4], [2, 2**32 - 1, 1]), counted([5], [3])])
    present = stock.ok("contains", tables=[part(range(1, 6), table="u")])["tables"][0]["present"]
    assert list(present) == [1, 0, 0, 1, 1]
    for bad in [1], [1, 0], [1, 1, 1]:
        assert "counts" in stock.refused("push", tables=[counted([1, 2], bad)])
    assert "counts" in stock.refused("assign", tables=[counted([1], [1])])


@also_on_a_member
def test_numbers_of_16_bits(stock):
    def halves(values):
        return part([1], valuesType="float16") | {"values": np.array(values, "<f2").tobytes()}

    stock.ok("push", tables=[halves([0.5, 3])])
    (rows,) = stock.ok("pull", tables=[part([1])], rowsType="float16")["tables"]
    assert (rows["rowsType"], np.frombuffer(rows["rows"], "<f2").tolist()) == (
        "float16",
        [-0.5, -3],
    )
    for bad in np.inf, np.nan:
        assert "not finite" in stock.refused("push", tables=[halves([1, bad])])
    assert "shape" in stock.refused("push", tables=[halves([1, 2, 3, 4])])


def test_the_other_verbs(stock):
    spec = {"dim": 1, "optimizer": {"kind": "adam"}, "shards": 1}
    stock.ok("createTable", table="u", spec=json.dumps(spec))
    slots = [{"name": "v", "values": float32s([4, 5, 6])}]
    stock.ok("assign", tables=[part([7, 8, 7], [1, 2, 3], "u", slots=slots)], steps=9)
    stock.ok("remove", tables=[part([8], table="u")])

    read = [part([7, 8], table="u")]
    assert stock.ok("contains", tables=read)["tables"][0]["present"] == b"\1\0"
    (got,) = stock.ok("retrieve", tables=read)["tables"]
    assert numbers(got["rows"])[0] == 3
    assert {s["name"]: numbers(s["values"]) for s in got["slots"]} == {"m": [0, 0], "v": [6, 0]}

    reply = stock.ok("scan", table="u")
    ids = reply["rows"]["ids"]
    while reply["cursor"]:
        reply = stock.ok("scan", table="u", cursor=reply["cursor"])
        ids += reply["rows"]["ids"]
    assert ids == int64s([7])

    stock.ok("dropTable", table="t")
    (info,) = stock.ok("describe", everything=True, usage=True)["tables"]
    assert (info["name"], info["steps"], info["shards"][0]["rows"]) == ("u", 9, 1)


@also_on_a_member
def test_dense(stock):
    stock.refused("pullDense", "notFound")
    whole = {"name": "w", "shape": [2, 1], "values": float32s([10, 20])}
    optimizer = json.dumps(EXACT["optimizer"])
    assert stock.ok("initDense", dense=[whole], optimizer=optimizer)["applied"]
    assert not stock.ok("initDense", dense=[whole])["applied"]
    indexed = {"name": "w", "shape": [2, 1], "values": float32s([1, 2]), "rows": int64s([1, 1])}
    version = stock.ok("push", dense=[indexed])["version"]
    assert numbers(stock.ok("pullDense")["dense"][0]["values"]) == [10, 17]
    assert not stock.ok("pullDense", since=version)["changed"]


def test_it_gets_the_same_bits_as_our_client(node, stock, connect):
    spec = {"dim": 5, "optimizer": {"kind": "adam"}, "dtype": "bfloat16", "seed": 1}
    for name in "theirs", "ours":
        stock.ok("createTable", table=name, spec=json.dumps(spec))
    random = np.random.default_rng(0)
    ids, grads = random.integers(0, 20, 500), random.standard_normal((500, 5), np.float32)
    stock.ok("push", tables=[part(ids, grads, "theirs")])
    store = connect(node)
    store.table("ours").push(ids, grads)
    assert contents(store.table("theirs")) == contents(store.table("ours"))


@also_on_a_member
def test_bad_table_parts_are_refused_whole(stock):
    spec = {"dim": 2, "optimizer": {"kind": "adagrad"}, "vocabulary_size": 10}
    stock.ok("createTable", table="films", spec=json.dumps(spec))
    good = part([1], [1, 1], "films")
    for change in [
        {"ids": bytes(9)},
        {"ids": b""},
        {"ids": int64s([1, 2])},
        {"ids": int64s([10])},
        {"ids": int64s([-1])},
        {"values": b""},
        {"values": bytes(9)},
        {"values": float32s([1, 1, 1])},
        {"values": float32s([1, np.nan])},
        {"values": float32s([-np.inf, 1])},
    ]:
        assert "films" in stock.refused("push", tables=[ONE, good | change]), change
        assert "films" in stock.refused("assign", tables=[good, good | change]), change
    for ids in bytes(9), int64s([10]):
        for method in "pull", "retrieve", "contains", "remove":
            assert "films" in stock.refused(method, tables=[good | {"ids": ids, "values": b""}])
    for name, values in ("m", [1, 1]), ("accumulator", [1]), ("accumulator", [1, np.nan]):
        slots = [{"name": name, "values": float32s(values)}]
        assert "films" in stock.refused("assign", tables=[good | {"slots": slots}])
    for step in {"lr": {"value": np.nan}}, {"lr": {"value": -1.0}}, {"baseVersion": 99}:
        stock.refused("push", tables=[ONE, good | {"step": step}])
    stock.refused("push", tables=[good, good | {"step": {"lr": {"value": 2.0}}}])
    stock.refused("push", tables=[ONE, part([1, 1], [3e38] * 4, "films")])
    stock.refused("push", "notFound", tables=[ONE, good | {"table": "flims"}])
    stock.refused("push", "notFound", tables=[ONE, good | {"tableId": 999}])
    stock.refused("assign", tables=[ONE, good])
    stock.refused("assign", tables=[])
    stock.refused("scan", table="films", shard=999)

    tables = stock.ok("describe", everything=True, usage=True)["tables"]
    assert {table["steps"] for table in tables} == {0}
    assert {shard["rows"] for table in tables for shard in table["shards"]} == {0}


@also_on_a_member
def test_bad_dense_parts_are_refused_whole(stock):
    good = {"name": "kernel", "shape": [2, 1], "values": float32s([1, 2])}
    malformed = [
        {"values": float32s([1])},
        {"values": float32s([1, 2, 3])},
        {"values": bytes(9)},
        {"values": float32s([1, np.nan])},
        {"offset": 1},
        {"offset": 2**64 - 1},
        {"shape": [2**40]},
        {"shape": [2**63 + 1, 2]},
    ]
    for change in malformed:
        assert "kernel" in stock.refused("initDense", dense=[good | change]), change
    stock.ok("initDense", dense=[good])
    indexed = [{"rows": rows} for rows in (int64s([0]), int64s([0, 2]), int64s([0, -1]), bytes(17))]
    for change in [*malformed, *indexed, {"shape": [1, 2]}]:
        assert "kernel" in stock.refused("push", tables=[ONE], dense=[good | change]), change
    assert stock.pull([1]) == [0, 0]
    assert numbers(stock.ok("pullDense")["dense"][0]["values"]) == [1, 2]


def test_bad_specs_are_refused(stock):
    for spec, cause in [
        ("", ""),
        ("{", ""),
        ("[2]", ""),
        ("{}", "dim"),
        ('{"dim": "2"}', "dim"),
        ('{"dim": 0}', "dim"),
        ('{"dim": 2, "dtpye": "float16"}', "dtpye"),
        ('{"dim": 2, "optimizer": {"kind": "lion"}}', "lion"),
        ('{"dim": 2, "initializer": {"kind": "normal", "dtpye": 1}}', "dtpye"),
        ('{"dim": 2, "optimizer": ' + "[" * 200_000 + "]" * 200_000 + "}", ""),
    ]:
        assert cause in stock.refused("createTable", table="u", spec=spec)
    for name in "", "x" * 256:
        assert "name" in stock.refused("createTable", table=name, spec='{"dim": 2}')


@also_on_a_member
def test_a_reply_too_large_for_one_message_is_refused(stock):
    stock.ok("createTable", table="wide", spec='{"dim": 16384}')
    for count in 513, 1_000_000:
        assert stock.refused("pull", tables=[part(np.arange(count), table="wide")])


def test_a_repeated_change_id_is_applied_once_on_any_connection(node, dial, stock):
    client, other = stock.ok("hello")["client"], stock.ok("hello")["client"]
    first = {"client": client, "sequence": 1}
    second = {"client": client, "sequence": 2, "unconfirmed": [1]}
    calls = [(stock, first), (stock, first), (stock, second), (dial(node), first)]
    calls += [(stock, first | {"client": other})]
    versions = [line.ok("push", change=change, tables=[ONE])["version"] for line, change in calls]
    assert versions == [2, 2, 3, 2, 4]
    assert stock.pull([1]) == [-3, -3]


@also_on_a_member
def test_a_change_id_that_the_node_cannot_judge_is_never_applied(stock):
    client = stock.ok("hello")["client"]
    for sequence in 1, 2:
        stock.ok("push", change={"client": client, "sequence": sequence}, tables=[ONE])
    for change in {"client": client, "sequence": 1}, {"client": client ^ 2**40, "sequence": 1}:
        stock.refused("push", "unknownClient", change=change, tables=[ONE])
    assert stock.pull([1]) == [-2, -2]


@also_on_a_member
def test_resolve(stock):
    client = stock.ok("hello")["client"]
    sent = {"client": client, "sequence": 1}
    late = {"client": client, "sequence": 2, "unconfirmed": [1]}
    stock.ok("push", change=sent, tables=[ONE])
    assert not stock.ok("resolve", change=late)["applied"]
    assert not stock.call("push", change=late, tables=[ONE])["applied"]
    assert stock.ok("resolve", change=sent)["version"] == stock.version() == 2


@also_on_a_member
def test_a_history_that_the_store_lacks_is_rolled_back(stock):
    epoch = stock.ok("describe")["status"]["epoch"]
    stock.refused("push", "rolledBack", context={"epoch": epoch ^ 2, "version": 1}, tables=[ONE])
    stock.refused("push", "rolledBack", context={"epoch": epoch, "version": 2}, tables=[ONE])
    assert stock.ok("push", context={"epoch": epoch, "version": 1}, tables=[ONE])["version"] == 2


def test_a_split_change_is_one_change(node, dial, stock):
    spec = {"dim": 1, "optimizer": {"kind": "adagrad"}}
    stock.ok("createTable", table="u", spec=json.dumps(spec))
    stock.ok("beginSplit", bytes=16 + 3 * 12)
    stock.ok("addParts", tables=[ONE, part([5], [1], "u")])
    stock.ok("addParts", tables=[part([5], [2], "u")])
    observer = dial(node)
    assert (observer.pull([1]), observer.version()) == ([0, 0], 2)

    assert stock.ok("push", tables=[part([5], [4], "u")], split=True)["version"] == 3
    (got,) = observer.ok("retrieve", tables=[part([5], table="u")])["tables"]
    assert numbers(got["slots"][0]["values"]) == [(1 + 2 + 4) ** 2]
    assert observer.pull([1]) == [-1, -1]


def test_a_split_change_that_goes_wrong_changes_nothing(node, dial, stock):
    stock.refused("addParts", tables=[ONE])
    stock.refused("push", tables=[ONE], split=True)
    assert "max_push_bytes" in stock.refused("beginSplit", bytes=2**20 + 1)
    stock.refused("push", tables=[ONE], split=True)

    for declared, parts, last in [
        (32, [ONE], part([2], [1, np.nan])),
        (16, [ONE, ONE], part([])),  # More than declared.
        (48, [ONE], ONE),  # A part went missing.
    ]:
        stock.ok("beginSplit", bytes=declared)
        stock.call("addParts", tables=parts)
        stock.refused("push", tables=[last], split=True)

    stock.ok("beginSplit", bytes=32)
    stock.ok("addParts", tables=[ONE])
    dial(node).refused("push", tables=[ONE], split=True)
    assert stock.pull([1]) == [0, 0]


@also_on_a_member
def test_max_push_bytes_also_bounds_a_push_that_is_not_split(stock):
    large = part(np.arange(70_000), np.ones((70_000, 2)))
    assert "max_push_bytes" in stock.refused("push", tables=[large])
