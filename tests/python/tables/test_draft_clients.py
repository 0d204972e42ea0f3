"""Drafts, as the Python client and a stock client make them."""

import json
import re
import signal

import numpy as np
import pytest

import embank
from checks import contents, exact_table, ones, refused
from data_directory import eventually, settings
from embank._drafts import create_draft, publish
from stock_connection import EXACT, part
from support import run_embank

SPEC = json.dumps(EXACT)
IDS = np.arange(60)


def drafts(store):
    return [(draft["name"], draft["rows"]) for draft in store.status()["drafts"]]


def test_only_the_status_sees_a_draft_until_it_is_published(shared_store):
    store = shared_store
    with create_draft(store, "t", SPEC) as first, create_draft(store, "u", SPEC) as second:
        first.assign(IDS, ones(60, 2), steps=7)
        assert (drafts(store), store.tables()) == ([("t", 60), ("u", 0)], [])
        assert store.status()["drafts"][0]["id"] == first.id
        with pytest.raises(embank.NotFoundError):
            store.table("t")
        version = store.version
        assert publish(store, [(first, "keep"), (second, "keep")]) == version + 1
        with refused(store, match="published or dropped"):
            first.assign([1], ones(1, 2))
    assert (drafts(store), store.tables(), store.version) == ([], ["t", "u"], version + 1)
    assert (len(store.table("t")), store.table("t").steps) == (60, 7)


@pytest.mark.parametrize(
    ("if_taken", "rows"), [("keep", [-1, -1, 0]), ("replace", [0, 5, 5]), ("merge", [-1, 5, 5])]
)
def test_a_draft_whose_name_is_taken(shared_store, if_taken, rows):
    with create_draft(shared_store, "t", SPEC) as draft:
        table = exact_table(shared_store)
        table.push([1, 2], ones(2, 2))
        draft.assign([2, 3], 5 * ones(2, 2))
        publish(shared_store, [(draft, if_taken)])
    assert table.pull([1, 2, 3])[:, 0].tolist() == rows
    assert drafts(shared_store) == []


def test_ctrl_c_drops_the_draft_and_leaves_the_table_of_its_name(shared_store):
    table = exact_table(shared_store)
    table.push([1], ones(1, 2))
    draft = create_draft(shared_store, "t", SPEC)
    draft.assign(IDS, ones(60, 2))
    with pytest.raises(KeyboardInterrupt), draft:
        signal.raise_signal(signal.SIGINT)
    assert (drafts(shared_store), list(contents(table))) == ([], [1])


def test_a_draft_that_nothing_refers_to_is_dropped(shared_store):
    create_draft(shared_store, "t", SPEC).assign([1], ones(1, 2))
    assert drafts(shared_store) == []


def test_a_draft_that_a_restore_has_set_back_cannot_be_published(directory):
    store = directory.open()
    with create_draft(store, "t", SPEC) as draft:
        draft.assign([1], ones(1, 2))
        checkpoint = store.checkpoint()
        draft.assign([2], ones(1, 2))
        store.restore(checkpoint)
        with pytest.raises(embank.RolledBackError):
            publish(store, [(draft, "keep")])
    assert store.tables() == []


def test_dropping_a_draft_does_not_hide_a_rollback(served):
    config = settings(storage={"durability": "checkpoint"})
    table = exact_table(served.open(config))
    table.store.checkpoint()
    with create_draft(table.store, "u", SPEC):
        table.push([1], ones(1, 2))
        served.crash()
        served.open(config)
    with pytest.raises(embank.RolledBackError):
        table.pull([1])


def test_an_embedded_store_opens_without_the_drafts_of_a_crashed_run(embedded):
    with create_draft(embedded.open(), "t", SPEC) as draft:
        draft.assign(IDS, ones(60, 2))
        embedded.crash()
    assert drafts(embedded.open()) == []


def test_the_status_command_lists_drafts(serve, connect):
    node = serve()
    with create_draft(connect(node), "t\n", SPEC) as draft:
        draft.assign(IDS, ones(60, 2))
        report = run_embank("status", node.address).stdout
    assert re.search(r"draft     60 rows .* for t\\x0a\n\nno tables", report)


def test_a_stock_client_fills_a_draft_through_a_node_that_routes(new_cluster, connect, dial):
    cluster = new_cluster(3)
    store, client = connect(cluster), dial(cluster.nodes[-1])
    exact_table(store)
    # The draft has other partitions than the table, and so other owners for its ids.
    spec = json.dumps(EXACT | {"max_rows": 2048})
    id_ = client.ok("createDraft", table="t", spec=spec)["table"]["id"]
    client.ok("assign", tables=[part(IDS, ones(60, 2), tableId=id_)])
    client.ok("publishDrafts", drafts=[{"table": "t", "draftId": id_, "ifTaken": "replace"}])
    assert store.table("t").contains(IDS).all()
    client.refused("dropTable", "notFound", table="t", draftId=id_)

    # The connections between the nodes must not keep a draft alive.
    client.ok("createDraft", table="u", spec=SPEC)
    client.kill()
    eventually(lambda: drafts(store) == [])
