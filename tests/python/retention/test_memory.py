"""What tables cost in resident memory. Each store lives in a process of its own."""

import json
import textwrap

import pytest

from support import run_python

MIB = 1 << 20

PRELUDE = """
import json, sys
import numpy as np
import embank

store = embank.connect(sys.argv[1], timeout=120) if sys.argv[1:] else embank.open(timeout=120)
pid = sys.argv[2] if sys.argv[1:] else "self"

def memory(field):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith(field))

def batches(count, size):
    for start in range(0, count, size):
        yield np.arange(start, min(start + size, count)) * 1_000_003
"""


@pytest.fixture
def measure(serve):
    """measure(where, script) runs a script in which memory() reads the process with the rows."""

    def run(where, script):
        node = serve() if where == "node" else None
        args = [node.address, node.process.pid] if node else []
        return json.loads(run_python(PRELUDE + textwrap.dedent(script), *args, timeout=900))

    return run


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("where", "dim"), [("embedded", 16), long("embedded", 64), long("node", 16), long("node", 64)]
)
def test_ten_million_rows_take_little_more_than_their_numbers(measure, where, dim):
    rows = 10_000_000
    script = f"""
        start = memory("VmRSS")
        table = store.create_table("t", {dim}, optimizer=embank.Adagrad())
        grads = np.ones((50_000, {dim}), np.float32)
        for ids in batches({rows}, 50_000):
            table.push(ids, grads)
        print([len(table), memory("VmHWM") - start])
    """
    stored, peak = measure(where, script)
    numbers = rows * dim * 2 * 4
    assert stored == rows
    assert numbers <= peak <= 1.15 * numbers + 24 * rows


@pytest.mark.parametrize("where", ["embedded", "node"])
def test_reading_unseen_ids_takes_no_memory(measure, where):
    script = """
        table = store.create_table("t", 32, optimizer=embank.Adam())
        def read(ids):
            table.pull(ids), table.retrieve(ids[:1000]), table.contains(ids)
        for ids in batches(100_000, 10_000):
            read(-ids)
        start = memory("VmHWM")
        for ids in batches(3_000_000, 10_000):
            read(ids)
        print([len(table), memory("VmHWM") - start])
    """
    stored, growth = measure(where, script)
    assert stored == 0
    assert growth < 16 * MIB  # The ids alone would take 23 MiB.


@pytest.mark.parametrize("where", ["embedded", "node"])
def test_the_memory_of_removed_rows_and_dropped_tables_is_used_again(measure, where):
    script = """
        grads = np.ones((10_000, 64), np.float32)
        def fill(offset):
            table = store.create_table("t", 64, initializer="zeros")
            for ids in batches(200_000, 10_000):
                table.push(ids + offset, grads)
            return table
        fill(0)
        start = memory("VmHWM")
        for offset in range(4):
            for ids in batches(200_000, 10_000):
                store.table("t").remove(ids + offset)
            fill(offset + 1)
        for _ in range(4):
            store.drop_table("t")
            fill(0)
        print(memory("VmHWM") - start)
    """
    assert measure(where, script) < 80 * MIB  # One filling takes 49 MiB.


@pytest.mark.parametrize(
    ("ids", "cap", "rules"),
    [
        (8_000_000, 200_000, {}),
        long(100_000_000, 1_000_000, {}),
        long(100_000_000, 1_000_000, {"admit_after": 2, "ttl_steps": 500}),
    ],
)
def test_a_capped_table_stays_flat_under_a_stream_of_new_ids(measure, tmp_path, ids, cap, rules):
    script = f"""
        store = embank.open({str(tmp_path)!r}, durability="checkpoint")
        table = store.create_table("t", 16, optimizer="adagrad", max_rows={cap}, **{rules})
        random, grads = np.random.default_rng(0), np.ones((22_000, 16), np.float32)
        for step, new in enumerate(batches({ids}, 20_000)):
            table.push(np.concatenate([new, random.integers(0, {cap}, 2000)]), grads)
            if step == {cap} // 10_000:
                store.checkpoint()
            if step == {ids} // 100_000:
                warm = peak = memory("VmRSS")
            elif step > {ids} // 100_000:
                peak = max(peak, memory("VmRSS"))
        print([len(table), warm, peak])
    """
    stored, warm, peak = measure("embedded", script)
    print(f"{stored} rows, {warm / MIB:.1f} MiB after warm-up, and at most {peak / MIB:.1f}")
    assert stored == cap or (rules and 0 < stored < cap)
    assert peak <= 1.05 * warm


@pytest.mark.parametrize(
    ("tables", "dim", "rules"), [(10, 64, {}), (200, 4, {"admit_after": 2, "max_rows": 10**8})]
)
def test_resident_memory_stays_near_the_limit(measure, config_file, tables, dim, rules):
    config = config_file('[[node]]\nmemory = "128MiB"\nshards = 8\n')
    script = f"""
        store = embank.open(config={str(config)!r})
        tables = [store.create_table(str(i), {dim}, **{rules}) for i in range({tables})]
        start, grads = memory("VmRSS"), np.ones((5000, {dim}), np.float32)
        try:
            for step, ids in enumerate(batches(10**8, 5000)):
                ids[:2000] = ids[2000:4000]
                tables[step % len(tables)].push(ids, grads)
        except embank.OutOfCapacityError:
            print(memory("VmRSS") - start)
    """
    assert 64 * MIB < measure("embedded", script) < 1.2 * 128 * MIB


def test_a_scan_does_not_copy_the_table(measure):
    script = """
        table = store.create_table("t", 256, initializer="zeros")
        for ids in batches(300_000, 2000):
            table.push(ids, np.ones((2000, 256), np.float32))
        start = memory("VmHWM")
        print([sum(len(part.ids) for part in table.scan()), memory("VmHWM") - start])
    """
    scanned, growth = measure("embedded", script)
    assert scanned == 300_000
    assert growth < 100 * MIB  # The table takes 293 MiB.


def test_small_tables_stay_small(measure):
    script = """
        start = memory("VmRSS")
        for name in range(200):
            table = store.create_table(str(name), 16, optimizer=embank.Adagrad(), shards=4)
            table.push(np.arange(100), np.ones((100, 16), np.float32))
        print(memory("VmHWM") - start)
    """
    assert measure("embedded", script) < 200 * MIB


@pytest.mark.long
@pytest.mark.parametrize("where", ["embedded", "node"])
def test_one_shard_with_more_than_2_to_the_31_numbers(measure, where):
    rows = 2**21 + 20_000
    script = f"""
        table = store.create_table(
            "t", 1024, optimizer=embank.SGD(lr=1), initializer="zeros", dtype="float16", shards=1
        )
        def marks(ids):
            digits = np.stack([ids % 2039, ids // 2039 % 2039], axis=1).astype(np.float32)
            return np.tile(digits, 512)
        for ids in batches({rows}, 4000):
            table.push(ids, -marks(ids))
        right = all(np.array_equal(table.pull(ids), marks(ids)) for ids in batches({rows}, 4000))
        print(json.dumps([len(table), right, memory("VmHWM")]))
    """
    stored, right, peak = measure(where, script)
    assert (stored, right) == (rows, True)
    assert peak < 1.15 * rows * 1024 * 2
