"""The same changes give the same bits, embedded or remote, on any number of shards."""

import pytest

import embank
from checks import DTYPES, OPTIMIZERS, noise
from history import training_bits


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_same_bits_on_any_layout(shared_store, name, dtype):
    with embank.open() as reference:
        expected = training_bits(reference, OPTIMIZERS[name], dtype, shards=1)
    for shards in 1, 2, 7:
        same = training_bits(shared_store, OPTIMIZERS[name], dtype, shards) == expected
        assert same, f"{shards} shards differ from one embedded shard"


def test_other_tables_and_versions_do_not_matter(new_store):
    quiet, busy = new_store(), new_store()
    busy.create_table("other", 2).push([1], noise(0, 1, 2))
    busy.init_dense({"w": noise(0, 2)}, version=1000)
    results = [training_bits(store, OPTIMIZERS["adam"], "bfloat16", 2) for store in (quiet, busy)]
    assert results[0] == results[1]
