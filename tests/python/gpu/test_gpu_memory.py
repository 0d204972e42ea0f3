"""A full GPU refuses a change whole, and works again once rows are freed."""

import itertools
import os

import numpy as np
import pytest
import torch

import embank
from checks import exact_table, ones
from gpu_mode import is_emulated

DIM, BATCH = 1024, 512
EMULATED_BYTES, REAL_BYTES = 128 << 20, 1 << 30


@pytest.fixture
def small_gpu(request, serve, connect):
    """A store whose first GPU has little memory left."""
    if is_emulated(request.config):
        yield connect(serve(env={**os.environ, "EMBANK_EMULATED_MEMORY": str(EMULATED_BYTES)}))
        return
    store = connect(serve())
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(0)
    ballast = torch.empty(max(free - REAL_BYTES, 0), dtype=torch.uint8, device="cuda:0")
    yield store
    del ballast
    torch.cuda.empty_cache()


def batch(number):
    return np.arange(number * BATCH, (number + 1) * BATCH), ones(BATCH, DIM)


def fill(table):
    """Pushes new rows until the GPU is full. Gives the number of batches that it took."""
    for number in itertools.count():
        assert number * BATCH * DIM * 4 < 4 * REAL_BYTES, "the GPU never filled"
        try:
            table.push(*batch(number))
        except embank.OutOfCapacityError:
            return number


def test_a_full_gpu_changes_nothing_and_takes_rows_again_after_a_remove(small_gpu):
    host = exact_table(small_gpu, "host", device="cpu")
    table = exact_table(small_gpu, "big", DIM, device="cuda:0")
    taken = fill(table)
    assert taken > 2
    new_ids, grads = batch(taken)
    with pytest.raises(embank.OutOfCapacityError, match="big"):
        small_gpu.push({"host": ([1], ones(1, 2)), "big": [([0], grads[:1]), (new_ids, grads)]})
    with pytest.raises(embank.OutOfCapacityError, match="big"):
        table.assign(new_ids, grads)
    assert (small_gpu.version, len(host)) == (2 + taken, 0)
    assert (len(table), table.steps) == (taken * BATCH, taken)
    assert not table.contains(new_ids).any()
    assert (table.pull([0, taken * BATCH - 1]) == -1).all()

    table.push(*batch(0))
    table.remove(batch(1)[0])
    table.push(new_ids, grads)
    assert table.pull([0, BATCH, taken * BATCH])[:, -1].tolist() == [-2, 0, -1]


def test_a_dropped_table_gives_its_memory_back(small_gpu):
    taken = fill(exact_table(small_gpu, "first", DIM, device="cuda:0"))
    small_gpu.drop_table("first")
    assert fill(exact_table(small_gpu, "second", DIM, device="cuda:0")) >= taken * 0.75 > 0
