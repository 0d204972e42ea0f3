"""A change whose connection breaks is applied once, or the caller can learn that it was not."""

from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np
import pytest

import embank
from checks import SLACK, exact_table, let_it_arrive, ones, within
from data_directory import eventually
from proxy import Proxy

IDS, GRADS = np.arange(1000), ones(1000, 2)
NO_ANSWER = (embank.UnavailableError, embank.TimeoutError)


@dataclass
class Setup:
    """`store` and `table` go through the proxy; `direct` does not."""

    proxy: Proxy
    store: embank.Store
    table: embank.Table
    direct: embank.Store

    def pushes_applied(self):
        table = self.direct.table("t")
        assert (table.retrieve(IDS).rows == -table.steps).all()
        return table.steps


@pytest.fixture
def through_proxy(serve, proxy_for, connect):
    def start(config="", flags=(), **options):
        node = serve(config, flags=flags)
        proxy = proxy_for(node)
        store = connect(proxy, **options)
        return Setup(proxy, store, exact_table(store), connect(node))

    return start


@pytest.mark.parametrize(
    ("fault", "after"),
    [("cut_request", 0), ("cut_request", 5000), ("cut_reply", 0), ("cut_reply", 20)],
)
def test_a_push_is_retried_and_applied_once(through_proxy, fault, after):
    setup = through_proxy()
    for count in 1, 2, 3:
        getattr(setup.proxy, fault)(after)
        assert setup.table.push(IDS, GRADS) == 1 + count
        assert setup.proxy.cuts == setup.pushes_applied() == count


def test_a_retry_gets_the_first_answer_and_is_not_found_stale(through_proxy):
    setup = through_proxy("[training]\nmax_staleness = 0\n")
    setup.proxy.cut_reply()
    assert setup.store.push({"t": (IDS, GRADS)}, base_version=1) == 2
    assert setup.proxy.cuts == setup.pushes_applied() == 1


def test_every_other_call_survives_a_lost_reply(through_proxy):
    setup = through_proxy()
    store, table = setup.store, setup.table
    calls = [
        (lambda: table.assign([1], ones(1, 2)), 2),
        (lambda: table.pull([1]).tolist(), [[1, 1]]),
        (lambda: [part.ids.tolist() for part in table.scan() if len(part.ids)], [[1]]),
        (lambda: table.remove([1]), 3),
        (lambda: store.init_dense({"w": ones(1)}), True),
        (lambda: len(store.create_table("u", 2)), 0),
        (lambda: store.drop_table("u") and None, None),
    ]
    for call, expected in calls:
        setup.proxy.cut_reply()
        assert call() == expected
    assert (setup.proxy.cuts, setup.direct.version) == (len(calls), 6)


def test_a_retried_assign_does_not_undo_what_came_after_it(through_proxy):
    setup = through_proxy()
    setup.proxy.cut_reply(stay_down=True)
    with ThreadPoolExecutor(1) as pool:
        assigning = pool.submit(setup.table.assign, [1], ones(1, 2))
        setup.direct.pull({"t": [1]}, min_version=2)
        setup.direct.table("t").assign([1], 5 * ones(1, 2))
        eventually(lambda: setup.proxy.cuts == 1)
        setup.proxy.down = False
        assert assigning.result() == 2
    assert setup.table.pull([1]).tolist() == [[5, 5]]


@pytest.mark.parametrize("seed", range(3))
def test_pushes_in_flight_keep_their_order_through_random_cuts(through_proxy, seed):
    setup, random, futures = through_proxy(), np.random.default_rng(seed), []
    for _ in range(10):
        if random.random() < 0.5:
            setup.proxy.cut_request(random.integers(200_000))
        else:
            setup.proxy.cut_reply(random.integers(600))
        futures += [setup.store.push({"t": (IDS, GRADS)}, wait=False) for _ in range(20)]
        setup.store.flush()
    assert [future.result() for future in futures] == list(range(2, 202))
    assert (setup.proxy.cuts, setup.pushes_applied()) == (10, 200)


def unanswered_push(setup):
    with within(1 + SLACK), pytest.raises(NO_ANSWER) as caught:
        setup.table.push(IDS, GRADS)
    assert caught.value.applied is None
    return caught.value


def test_resolve_finds_a_push_that_was_applied(through_proxy):
    setup = through_proxy(timeout=1)
    setup.proxy.cut_reply(stay_down=True)
    error = unanswered_push(setup)
    with pytest.raises(NO_ANSWER):
        error.resolve()
    setup.proxy.down = False
    assert error.resolve() == error.resolve() == 2
    assert setup.pushes_applied() == 1


def test_resolve_finds_it_after_later_pushes(through_proxy):
    setup = through_proxy(timeout=1)
    setup.proxy.cut_reply(stay_down=True)
    error = unanswered_push(setup)
    setup.proxy.down = False
    assert [setup.table.push(IDS, GRADS) for _ in range(3)] == [3, 4, 5]
    assert error.resolve() == 2


def test_resolve_aborts_a_push_for_good_even_if_it_arrives_later(through_proxy):
    setup = through_proxy(timeout=1)
    setup.proxy.hold_request(stay_down=True)
    error = unanswered_push(setup)
    setup.proxy.down = False
    assert error.resolve() is None
    assert setup.table.push(IDS, GRADS) == 2
    assert setup.table.push(IDS, GRADS) == 3
    setup.proxy.deliver_held()
    assert error.resolve() is None
    assert setup.pushes_applied() == 2


def test_the_first_copy_of_a_retried_push_may_arrive_last(through_proxy):
    setup = through_proxy()
    setup.proxy.hold_request()
    assert [setup.table.push(IDS, GRADS) for _ in range(3)] == [2, 3, 4]
    setup.proxy.deliver_held()
    assert setup.pushes_applied() == 3


def test_a_push_that_never_reached_the_node_resolves_to_none(through_proxy):
    setup = through_proxy(timeout=1)
    setup.proxy.cut_request(stay_down=True)
    error = unanswered_push(setup)
    setup.proxy.down = False
    assert error.resolve() is None
    assert setup.table.push(IDS, GRADS) == 2
    assert setup.pushes_applied() == 1


@pytest.fixture
def restorable(through_proxy, tmp_path):
    return through_proxy(flags=["--data", tmp_path / "data"], timeout=1)


def push_whose_reply_is_lost(setup):
    setup.proxy.cut_reply(stay_down=True)
    error = unanswered_push(setup)
    setup.proxy.down = False
    return error


def test_the_first_copy_of_a_push_is_not_applied_after_a_restore_undid_it(restorable):
    before = restorable.direct.checkpoint()
    restorable.proxy.hold_request()
    assert restorable.table.push(IDS, GRADS) == 2
    restorable.direct.restore(before, force=True)
    restorable.proxy.deliver_held()
    assert restorable.pushes_applied() == 0


def test_resolve_finds_a_push_that_a_second_restore_brought_back(restorable):
    before = restorable.direct.checkpoint()
    error = push_whose_reply_is_lost(restorable)
    after = restorable.direct.checkpoint()
    restorable.direct.restore(before, force=True)
    restorable.direct.restore(after, force=True)
    assert (error.resolve(), restorable.pushes_applied()) == (2, 1)


def test_resolve_is_not_misled_by_the_same_version_on_another_branch(restorable):
    before = restorable.direct.checkpoint()
    exact_table(restorable.direct, "other")
    elsewhere = restorable.direct.checkpoint()
    restorable.direct.restore(before, force=True)
    error = push_whose_reply_is_lost(restorable)
    assert restorable.direct.version == elsewhere.version
    restorable.direct.restore(elsewhere, force=True)
    assert (error.resolve(), restorable.pushes_applied()) == (None, 0)


@pytest.mark.parametrize("cut", ["while the round is open", "as it commits"])
def test_a_retried_sync_push_counts_once(serve, proxy_for, connect, cut):
    node = serve('[training]\nmode = "sync"\ngrads_to_wait = 2\n')
    proxy = proxy_for(node)
    a, b = connect(proxy, rank=0), connect(node, rank=1)
    table = exact_table(a)
    waiting = a.push({"t": ([1], ones(1, 2))}, wait=False)
    let_it_arrive()
    proxy.cut_reply()
    if cut == "while the round is open":
        assert a.version == 1
        let_it_arrive()
    assert b.push({"t": ([1], 10 * ones(1, 2))}) == waiting.result() == 2

    waiting = b.push({"t": ([1], 100 * ones(1, 2))}, wait=False)
    let_it_arrive()
    assert a.push({"t": ([1], 1000 * ones(1, 2))}) == waiting.result() == 3
    assert (proxy.cuts, table.pull([1])[0, 0]) == (1, -1111)


def test_resolve_still_works_after_close(through_proxy):
    setup = through_proxy(timeout=1)
    setup.proxy.cut_reply(stay_down=True)
    error = unanswered_push(setup)
    setup.store.close()
    setup.proxy.down = False
    assert error.resolve() == 2


def test_a_push_that_reports_an_earlier_failure_does_not_pass_for_applied(through_proxy):
    setup = through_proxy(timeout=1)
    setup.proxy.cut_reply(stay_down=True)
    wait([setup.table.push(IDS, GRADS, wait=False)])
    setup.proxy.down = False
    with pytest.raises(NO_ANSWER, match="not sent") as caught:
        setup.table.push(IDS, GRADS)
    assert (caught.value.applied, caught.value.resolve()) == (False, None)
    assert [error.resolve() for error in caught.value.earlier] == [2]
    assert setup.pushes_applied() == 1
