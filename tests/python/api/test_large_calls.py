"""Calls with more than the 32 MiB of payload that one message carries."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embank
from checks import assert_same_bits, exact_table, noise, ones, refused

ROWS, DIM = 9000, 1024  # 35 MiB
IDS = np.arange(ROWS)
LIMITED = '[limits]\nmax_push_bytes = "1MiB"\n'


@pytest.fixture(scope="module")
def values():
    return noise(0, ROWS, DIM)


def test_push_and_pull(shared_store, values):
    table, small = exact_table(shared_store, dim=DIM), exact_table(shared_store, "small")
    version = shared_store.version
    # The last id repeats the first, so the two lie in different messages if split naively.
    ids = np.append(IDS[:-1], 0)
    assert shared_store.push({"t": (ids, values), "small": ([1], ones(1, 2))}) == version + 1
    assert (table.steps, small.steps, len(table)) == (1, 1, ROWS - 1)

    expected = 0 - values
    expected[[0, -1]] = -(values[0] + values[-1])
    got = shared_store.pull({"t": ids.reshape(3, -1), "small": [1]})
    assert_same_bits(got["t"], expected.reshape(3, -1, DIM))
    assert (got["small"].tolist(), got.version) == ([[-1, -1]], version + 1)
    out = np.empty_like(values)
    table.pull(ids, out=out)
    assert_same_bits(out, expected)


def test_tables_that_are_too_large_only_together(shared_store, values):
    parts = dict(zip("abcde", np.split(values, 5), strict=True))
    ids = IDS[: ROWS // 5]
    for name in parts:
        exact_table(shared_store, name, DIM)
    version = shared_store.version
    assert shared_store.push({name: (ids, part) for name, part in parts.items()}) == version + 1
    got = shared_store.pull(dict.fromkeys(parts, ids))
    assert all(np.array_equal(got[name], -part) for name, part in parts.items())


def test_assign_and_retrieve_with_slots(shared_store, values):
    table = shared_store.create_table("t", DIM, optimizer=embank.Adam())
    version = shared_store.version
    rows, m, v = np.split(np.abs(values), 3)
    ids = np.append(np.arange(len(rows) - 1), 0)
    assert table.assign(ids, rows, {"m": m, "v": v}, steps=9) == version + 1
    got, winners = table.retrieve(ids), np.where(ids == 0, -1, ids)
    assert (got.ids.tolist(), table.steps) == (ids.tolist(), 9)
    assert_same_bits(got.rows, rows[winners])
    assert_same_bits(got.slots["m"], m[winners])
    assert_same_bits(got.slots["v"], v[winners])


def test_many_bags(shared_store, values):
    table = exact_table(shared_store, dim=DIM, combiner="sum")
    bags = embank.Bags(IDS[::2], (np.arange(ROWS + 1) + 1) // 2, 2 * ones(ROWS // 2))
    shared_store.push({"t": (bags, values)})
    expected = -4 * values
    expected[1::2] = 0
    assert np.array_equal(shared_store.pull({"t": bags})["t"], expected)
    assert len(table) == ROWS // 2


def test_more_ids_than_one_message_holds(shared_store):
    ids = np.arange(4_300_000)
    table = exact_table(shared_store, dim=1)
    stored = ids[::100_003]
    table.assign(stored, ones(len(stored), 1))
    assert np.array_equal(np.flatnonzero(table.contains(ids)), stored)
    assert np.array_equal(np.flatnonzero(table.pull(ids)), stored)
    version = shared_store.version
    assert table.remove(ids) == version + 1
    assert len(table) == 0


def test_one_bag_with_more_ids_than_one_message_holds(shared_store):
    ids, rows = np.arange(4_300_000) % 1000, noise(0, 1000, 1)
    exact_table(shared_store, dim=1, combiner="sum").assign(np.arange(1000), rows)
    got = shared_store.pull({"t": embank.Bags(ids, [0, len(ids)])})
    assert_same_bits(got["t"], np.add.accumulate(rows[ids])[-1:])


@pytest.mark.parametrize("shape", [(ROWS, DIM), (ROWS * DIM,), (1, ROWS * DIM)], ids=str)
def test_dense(store, values, shape):
    values = values.reshape(shape)
    assert store.init_dense({"w": values, "b": ones(2)}, optimizer=embank.SGD(lr=1))
    assert store.push({}, dense={"w": -values, "b": ones(2)}) == 2
    got = store.pull_dense()
    assert (got.version, got["b"].tolist()) == (2, [0, 0])
    assert_same_bits(got["w"], 2 * values)
    store.assign_dense({"w": values})
    assert_same_bits(store.pull_dense(since=2)["w"], values)
    assert store.pull_dense(since=3) is None


def test_a_fault_at_the_end_of_a_split_push_refuses_all_of_it(shared_store, values):
    table = exact_table(shared_store, dim=DIM, vocabulary_size=ROWS)
    with refused(shared_store, match="vocabulary"):
        table.push(IDS + 1, values)
    spoiled = values.copy()
    spoiled[-1, -1] = np.nan
    with refused(shared_store):
        table.push(IDS, spoiled)
    with refused(shared_store, embank.NotFoundError):
        shared_store.push({"t": (IDS, values)}, dense={"absent": ones(1)})


def test_nobody_sees_half_of_a_split_push(serve, connect):
    node = serve()
    table, reader = exact_table(connect(node), dim=DIM), connect(node)
    grads = ones(ROWS, DIM)
    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(lambda: [table.push(IDS, grads) for _ in range(3)])
        while not writer.done():
            got = reader.pull({"t": IDS[::499]})
            assert (got["t"] == 1 - got.version).all()
        assert writer.result() == [2, 3, 4]


@pytest.mark.parametrize(
    ("fault", "after"), [("cut_request", 10 << 20), ("cut_request", 34 << 20), ("cut_reply", 0)]
)
def test_a_split_push_that_is_cut_is_applied_once(serve, proxy_for, connect, values, fault, after):
    proxy = proxy_for(serve())
    table = exact_table(connect(proxy), dim=DIM)
    getattr(proxy, fault)(after)
    assert table.push(IDS, values) == 2
    proxy.cut_reply(20 << 20)
    assert np.array_equal(table.pull(IDS), -values)
    assert (proxy.cuts, table.steps) == (2, 1)


def test_a_split_push_that_never_ends_changes_nothing(serve, proxy_for, connect, values):
    node = serve()
    proxy, direct = proxy_for(node), connect(node)
    table = exact_table(connect(proxy, timeout=2), dim=DIM)
    proxy.cut_request(34 << 20, stay_down=True)
    with refused(direct, (embank.UnavailableError, embank.TimeoutError)) as caught:
        table.push(IDS, values)
    proxy.down = False
    assert caught.value.applied is False or caught.value.resolve() is None
    assert table.push([1], ones(1, DIM)) == 2
    assert len(table) == 1


def test_split_pushes_meet_in_one_sync_round(serve, connect, values):
    node = serve('[training]\nmode = "sync"\ngrads_to_wait = 2\n')
    stores = [connect(node, rank=rank) for rank in range(2)]
    table = exact_table(stores[0], dim=DIM)
    futures = [store.push({"t": (IDS, values)}, wait=False) for store in stores]
    assert [future.result() for future in futures] == [2, 2]
    assert np.array_equal(table.pull(IDS), -2 * values)


@pytest.mark.parametrize("rows", [300, ROWS])
def test_a_push_past_max_push_bytes_is_refused_whole(new_store, values, rows):
    store = new_store(LIMITED)
    table = exact_table(store, dim=DIM)
    exact_table(store, "small")
    with refused(store, match="max_push_bytes"):
        store.push({"small": ([1], ones(1, 2)), "t": (IDS[:rows], values[:rows])})
    assert table.push(IDS[:200], values[:200]) == 3


def test_max_push_bytes_counts_after_duplicates_are_summed_and_spares_pulls(new_store):
    table = exact_table(new_store(LIMITED), dim=DIM)
    table.push(IDS % 100, ones(ROWS, DIM))
    assert (table.pull(IDS % 100) == -ROWS / 100).all()
