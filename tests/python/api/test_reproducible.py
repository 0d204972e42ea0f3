"""The same changes give the same bits, embedded or remote, on any number of shards."""

import hashlib

import numpy as np
import pytest

import embank
from checks import DTYPES, OPTIMIZERS, contents, noise


def train(store, optimizer, dtype, shards):
    """Trains on gradients that depend on earlier pulls. Gives a digest of those, and the rows."""
    random, pulled = np.random.default_rng(0), hashlib.sha256()
    table = store.create_table("t", 19, optimizer=optimizer, dtype=dtype, shards=shards)
    # Small and large batches, since a store may treat them differently.
    for step, count in enumerate([3, 300, 12_000, 1, 300]):
        ids = random.zipf(1.3, count) % 5000 - 100
        offsets = np.sort([0, *random.integers(0, count + 1, count // 4), count])
        combiner = ["sum", "mean", "sqrtn"][step % 3]
        bags = embank.Bags(random.permutation(ids), offsets, random.random(count), combiner)
        rows, pooled = store.pull({"t": (ids, bags)})["t"]
        pulled.update(rows.tobytes() + pooled.tobytes())
        store.push({"t": [(ids, (rows + noise(step, count, 19)) / count), (bags, pooled / count)]})
        table.remove(ids[:2])
        table.assign(ids[-2:], noise(step, len(ids[-2:]), 19))
    result = pulled.hexdigest(), contents(table)
    store.drop_table("t")
    return result


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_same_bits_on_any_layout(shared_store, name, dtype):
    with embank.open() as reference:
        expected = train(reference, OPTIMIZERS[name], dtype, shards=1)
    for shards in 1, 2, 7:
        same = train(shared_store, OPTIMIZERS[name], dtype, shards) == expected
        assert same, f"{shards} shards differ from one embedded shard"


def test_other_tables_and_versions_do_not_matter(new_store):
    quiet, busy = new_store(), new_store()
    busy.create_table("other", 2).push([1], noise(0, 1, 2))
    busy.init_dense({"w": noise(0, 2)}, version=1000)
    results = [train(store, OPTIMIZERS["adam"], "bfloat16", 2) for store in (quiet, busy)]
    assert results[0] == results[1]
