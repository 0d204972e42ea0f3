"""A copy of many tables keeps the drafts that it has finished, and a draft takes ages."""

import json

import numpy as np
import pytest

import embank
from checks import contents, ones
from cluster import owners
from data_directory import eventually
from embank._drafts import create_draft, publish
from mid_copy import drafted_rows
from stock_connection import EXACT, part

SPEC = json.dumps(EXACT)


def assert_outlives_an_orphan(store, other_client, disturb):
    """The orphan loses its client at the moment when the finished draft loses its connection."""
    finished, current = (create_draft(store, name, SPEC) for name in ("finished", "current"))
    finished.assign([1], ones(1, 2))
    orphan = create_draft(other_client, "orphan", SPEC)
    disturb()
    eventually(lambda: current.assign([2], ones(1, 2)) and orphan.name not in drafted_rows(store))
    publish(store, [(finished, "keep"), (current, "keep")])
    assert list(contents(store.table("finished"))) == [1]


def test_finished_drafts_outlive_their_connection(serve, proxy_for, connect):
    node = serve()
    ours, theirs = proxy_for(node), proxy_for(node)

    def reconnect():
        ours.sever()
        ours.heal()
        theirs.sever()

    assert_outlives_an_orphan(connect(ours), connect(theirs, timeout=1), reconnect)


@pytest.mark.long
def test_finished_drafts_outlive_a_kill_of_the_node(served):
    store = served.open()
    with embank.connect(served.address) as other:
        assert_outlives_an_orphan(store, other, lambda: (served.crash(), served.open()))


class AgedDraft:
    """A stock client's draft at step 10."""

    def __init__(self, stock, **rules):
        self.stock = stock
        self.id = stock.ok("createDraft", table="t", spec=json.dumps(EXACT | rules))["table"]["id"]
        stock.ok("assign", tables=[self.rows({})], steps=10)

    def rows(self, last_steps, **more):
        steps = np.array(list(last_steps.values()), "<u8").tobytes()
        given = {"tableId": self.id, "lastSteps": steps, "values": ones(len(last_steps), 2)}
        return part(list(last_steps), **given | more)

    def assign(self, last_steps):
        self.stock.ok("assign", tables=[self.rows(last_steps)])

    def publish(self):
        self.stock.ok("publishDrafts", drafts=[{"table": "t", "draftId": self.id}])


def test_rows_leave_by_the_ages_that_they_came_with(serve, dial, connect):
    node = serve()
    draft = AgedDraft(dial(node), max_rows=3, ttl_steps=10)
    draft.assign({1: 8, 2: 2**63, 3: 6, 4: 6, 5: 6})
    draft.assign({6: 7, 7: 2})
    draft.publish()
    table = connect(node).table("t")
    for steps, left in (10, [1, 2, 6]), (17, [1, 2]), (18, [2]), (20, []):
        table.assign([], [], steps=steps)
        assert sorted(contents(table)) == left


def test_a_row_expires_in_time_in_the_place_of_a_younger_one(serve, dial, connect):
    node = serve()
    draft = AgedDraft(dial(node), max_rows=2048, ttl_steps=10, shards=1)
    # The table has two partitions. The first overflows, and a row of the second takes the place.
    ids = np.arange(3000)
    first, second = (ids[owners(ids, 2) == half].tolist() for half in (0, 1))
    draft.assign(dict.fromkeys(first[:1025], 10))
    draft.assign({second[0]: 1})
    draft.publish()
    table = connect(node).table("t")
    assert second[0] in table
    table.push([], [])
    assert (second[0] in table, len(table)) == (False, 1024)


def test_ages_that_make_no_sense_are_refused(serve, dial):
    stock = dial(serve())
    plain, draft = AgedDraft(stock), AgedDraft(stock, admit_after=3)
    one, three = (np.array([count], "<u4").tobytes() for count in (1, 3))
    for wrong, cause in [
        (plain.rows({1: 1}), "with retention"),
        (draft.rows({1: 1}, lastSteps=bytes(16)), "for each id"),
        (draft.rows({1: 1}, counts=one), "no rows"),
        (draft.rows({1: 1}, counts=three, values=()), "below admit_after"),
        (draft.rows({1: 1}, counts=one + one, values=()), "needs a count"),
    ]:
        assert cause in stock.refused("assign", tables=[wrong])
    draft.publish()
    for method in "assign", "push":
        assert "only a draft" in stock.refused(method, tables=[draft.rows({1: 1}, tableId=0)])
