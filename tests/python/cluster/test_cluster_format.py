"""The files that a cluster wrote in format 1 stay readable."""

import shutil
from pathlib import Path

import pytest

import embank
from checks import state
from cluster import owners
from format_reader import read_manifest, read_state

# Written once, by samples/write_cluster_sample.py. A later release must read it as it is.
SAMPLE = Path(__file__).parents[1] / "samples" / "format-1-cluster"
IDS = list(range(8))


@pytest.fixture
def sample(new_cluster, connect):
    cluster = new_cluster(2, durable=True, start=False)
    shutil.copytree(SAMPLE, cluster.folder, dirs_exist_ok=True)
    return connect(cluster.start())


def dense_of(store):
    return {name: value.item() for name, value in store.pull_dense().items()}


def test_the_samples_logs(sample):
    assert set(owners(IDS[2:], 2)) == {0, 1}
    assert (sample.version, sample.tables()) == (8, ["users", "late"])
    users, late = sample.table("users"), sample.table("late")
    got = users.retrieve(IDS)
    assert got.rows.tolist() == [[7, 8], [0, 0], *([-1.5 * id_, -2.5] for id_ in IDS[2:])]
    momentum = got.slots["momentum"].tolist()
    assert momentum == [[0.5, 0.25], [0, 0], *([id_ / 2, 1.5] for id_ in IDS[2:])]
    assert (len(users), users.steps, late.steps, late.spec.dtype) == (7, 40, 1, "bfloat16")
    assert late.pull(IDS).tolist() == [[-id_] for id_ in IDS]
    assert dense_of(sample) == {"bias": 3} | {f"w{n}": n - 0.5 for n in range(6)}


def test_the_samples_checkpoint(sample):
    written = sample.restore()
    assert (written.version, written.extra) == (3, {"position": b"17"})
    assert len(read_manifest(Path(written))["dense"]["files"]) == 2
    assert sample.table("users").pull(IDS).tolist() == [[-id_, -1] for id_ in IDS]
    assert dense_of(sample) == {f"w{n}": n for n in range(6)}
    with embank.open(restore=written.path) as alone:
        assert state(alone) == state(sample) == read_state(Path(written))
