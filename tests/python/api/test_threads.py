"""One store, or one node, used by many threads at once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embank
from checks import SLACK, exact_table, let_it_arrive, ones, within


def test_no_push_is_lost_and_each_gets_its_own_version(shared_store):
    table = exact_table(shared_store, shards=3)
    first = shared_store.version + 1

    def work(worker):
        versions = []
        for count in range(1, 61):
            versions.append(table.push([-1, worker], ones(2, 2)))
            assert table.pull([worker]).tolist() == [[-count, -count]]
        return versions

    with ThreadPoolExecutor(8) as pool:
        versions = [version for each in pool.map(work, range(8)) for version in each]
    assert sorted(versions) == list(range(first, first + 480))
    assert (table.pull([-1]).tolist(), table.steps) == ([[-480, -480]], 480)


@pytest.mark.parametrize("count", [20, 20_000])
@pytest.mark.one_node("the nodes of a cluster may answer from different versions")
def test_a_pull_sees_all_of_a_push_or_none_of_it(store, count):
    names, ids = ["a", "b", "c"], np.arange(count)
    for name, shards in zip(names, [1, 2, 7], strict=True):
        exact_table(store, name, 4, shards=shards)
    store.init_dense({"u": np.zeros(5), "w": np.zeros(5)}, optimizer=embank.SGD(lr=1))
    start, pushes = store.version, 200 if count < 1000 else 25

    def write():
        for _ in range(pushes):
            store.push(
                {name: (ids, ones(count, 4)) for name in names}, dense={"u": ones(5), "w": ones(5)}
            )

    with ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(write) for _ in range(2)]
        finished = False
        while not finished:
            finished = all(writer.done() for writer in writers)
            for got in store.pull(dict.fromkeys(names, ids)), store.pull_dense():
                assert all((values == start - got.version).all() for values in got.values())
        for writer in writers:
            writer.result()
    assert store.version == start + 2 * pushes


def test_a_push_that_races_with_a_drop_applies_whole_or_not_at_all(shared_store):
    kept = exact_table(shared_store, "kept")

    def create_and_drop():
        for _ in range(100):
            exact_table(shared_store, "passing")
            shared_store.drop_table("passing")

    applied = 0
    with ThreadPoolExecutor(1) as pool:
        dropper = pool.submit(create_and_drop)
        while not dropper.done():
            try:
                shared_store.push({name: ([1], ones(1, 2)) for name in ["kept", "passing"]})
            except embank.NotFoundError:
                continue
            applied += 1
        dropper.result()
    assert (kept.steps, kept.pull([1])[0, 0]) == (applied, -applied)


def test_many_clients_of_one_node(serve, connect):
    node = serve()
    table = exact_table(connect(node))

    def work(_):
        with embank.connect(node.address) as store:
            for _ in range(10):
                store.table("t").push([1], ones(1, 2))

    with ThreadPoolExecutor(10) as pool:
        list(pool.map(work, range(40)))
    assert table.pull([1]).tolist() == [[-400, -400]]


def errors_when_closed_under(store, calls):
    """Closes the store while each call runs in a thread. A call that hangs gives no error."""
    errors = []

    def run(call):
        try:
            call()
        except embank.Error as error:
            errors.append(error)

    threads = [threading.Thread(target=run, args=[call], daemon=True) for call in calls]
    for thread in threads:
        thread.start()
    let_it_arrive()
    with within(SLACK):
        store.close()
    for thread in threads:
        thread.join(SLACK)
    return errors


def test_close_ends_a_call_that_waits_in_another_thread(new_store):
    store = new_store(timeout=600)
    exact_table(store)
    errors = errors_when_closed_under(store, [lambda: store.pull({"t": [1]}, min_version=99)])
    assert len(errors) == 1


def test_close_while_other_threads_are_busy(store):
    table = exact_table(store)

    def work():
        while True:
            table.push(np.arange(1000), table.pull(np.arange(1000)) * 0)

    assert len(errors_when_closed_under(store, [work] * 4)) == 4
