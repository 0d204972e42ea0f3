"""DistributedDataParallel under torchrun: embank's layers against torch.nn's, on two ranks."""

import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import ranked_loops
import torchrun_trainer
from data_directory import settings
from support import Node
from torch_twins import DIM, ROWS
from torchrun_trainer import LOOPS, RANKS

KINDS = ["collection", "converted"]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """Each rank's results, from one run of torchrun."""
    folder = tmp_path_factory.mktemp("torchrun")
    config = folder / "node.toml"
    config.write_text(settings(training={"mode": "sync", "grads_to_wait": RANKS}))
    nodes = [Node(*file, "--listen", "127.0.0.1:0") for file in ([config], [])]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    process = subprocess.Popen(
        [
            *torchrun,
            *loopback,
            torchrun_trainer.__file__,
            folder,
            *(node.address for node in nodes),
        ],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
    )
    try:
        assert process.wait(600) == 0
    finally:
        process.terminate()  # Unlike a kill, this lets it end its ranks.
        process.wait()
        for node in nodes:
            node.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("loop", [loop.__name__ for loop in LOOPS])
def test_each_rank_trains_as_on_torch(ranks, kind, loop):
    results = [rank[f"{kind}/{loop}"] for rank in ranks]
    for ours, theirs in results:
        assert_close(ours, theirs)
    (_, first), (_, second) = (ours for ours, _ in results)
    assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_all_ranks_skip_the_push_and_lower_their_scale(ranks, kind):
    name = f"{kind}/overflow_of_rows_alone"
    for rank in ranks:
        (scales, _), _ = rank[name]
        assert scales == [1024, 512, 512, 256, 256, 512, 512]
        assert rank[f"{name}/steps"] == 5


@pytest.mark.parametrize("loop", ranked_loops.LOOPS)
def test_the_ranks_train_like_one_process_on_the_mean_of_their_losses(ranks, loop):
    first, second = (rank[loop] for rank in ranks)
    assert_close(first, ranked_loops.run(loop))
    assert_close(first[1], second[1], rtol=0, atol=0)


def test_ranks_with_embedded_stores_must_not_share_a_name_unless_they_say_so(ranks):
    for rank in ranks:
        refusal, steps = rank["one name"]
        assert ("'shared'" in refusal, "sync=False" in refusal, steps) == (True, True, 0)
        assert rank["sync=False"] == rank["own names"] == (-1, 2)


def test_ranks_that_convert_at_once_all_read_the_whole_copy_of_rank_0(ranks):
    for rank in ranks:
        assert torch.equal(rank["convert"], torch.ones(ROWS, DIM))
