"""What a load gives must not depend on how its checkpoint came about."""

import numpy as np

import embank
from checks import ones


def test_rows_keep_their_ages_after_a_load_has_raised_the_steps(tmp_path):
    with embank.open(tmp_path / "old") as old, embank.open(tmp_path / "tuned") as tuned:
        old.create_table("t", 1).assign([1], ones(1, 1), steps=1000)
        tuned.create_table("t", 1, ttl_steps=2).push([2], ones(1, 1))
        tuned.load(old.checkpoint())
        with embank.open() as store:
            store.load(tuned.checkpoint())
            table = store.table("t")
            for are_there in [True, True], [False, False]:
                table.push([3], ones(1, 1))
                assert table.contains([1, 2]).tolist() == are_there


def test_the_versions_of_a_load_do_not_depend_on_the_shards_that_wrote_it(tmp_path):
    versions = set()
    for shards in 1, 5:
        with embank.open(tmp_path / str(shards), shards=shards) as source, embank.open() as store:
            source.create_table("t", 1, admit_after=2).push(np.arange(100), ones(100, 1))
            versions.add(store.load(source.checkpoint()))
            assert store.status()["tables"]["t"]["pending"] == 100
    assert len(versions) == 1
