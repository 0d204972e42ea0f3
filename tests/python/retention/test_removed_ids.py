"""Ids that come and go between checkpoints cost bounded memory, and increments stay exact."""

import contextlib
import resource

import numpy as np
import pytest

import embank
from checks import exact_table, ones, scanned_ids
from data_directory import settings

MIB = 1 << 20


@contextlib.contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.footprint
def test_removes_between_checkpoints_take_bounded_memory(new_cluster, connect):
    config = settings(checkpoint={"dir": "shared"}, storage={"durability": "checkpoint"})
    node = new_cluster(1, config, durable=True).lead
    table, ids = exact_table(connect(node), dim=1), np.arange(100_000)
    peaks = []
    for turn in range(120):
        table.push(ids[:1000] + turn * len(ids), ones(1000, 1))
        table.remove(ids + (turn - 1) * len(ids))
        peaks.append(node.peak_memory())
    assert peaks[-1] - peaks[19] < 30 * MIB  # Keeping the removed ids would take 76 MiB.


@pytest.mark.parametrize("rules", [{}, {"admit_after": 2, "ttl_steps": 6}], ids=["plain", "rules"])
def test_increments_are_exact_after_any_number_of_removes(embedded, rules):
    store = embedded.open(settings(node={"shards": 1}, storage={"durability": "checkpoint"}))
    table, random = exact_table(store, dim=1, **rules), np.random.default_rng(0)
    # A second, large table ensures that no increment is as large as the full checkpoint.
    exact_table(store, "ballast", 1).push(np.arange(50_000), ones(50_000, 1))
    increments = 0
    for turn in range(30):
        for _ in range(3):
            table.push(random.integers(0, 1500, 400), ones(400, 1))
            table.remove(random.integers(0, 1500, 200))
            if random.random() < 0.25:
                table.remove(np.arange(-6000, 0))
        if turn % 4 == 2:
            with full_disk(), pytest.raises(embank.OutOfCapacityError):
                store.checkpoint()
            continue
        checkpoint = store.checkpoint()
        increments += not checkpoint.full
        saved, ids = embank.Checkpoint(checkpoint).table("t"), np.arange(1500)
        assert sorted(scanned_ids(saved)) == sorted(scanned_ids(table))
        assert (saved.pull(ids) == table.pull(ids)).all()
    assert increments > 10
