"""The ranks of a named round may push gradients that lie on a GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

import embank
from checks import assert_same_bits, noise

IDS = [np.array([3, -1, 7]), np.array([7, 3, 0])]


def test_a_round_with_cuda_tensors_gives_the_bits_of_one_push_on_the_cpu(cuda):
    gradients = [noise(rank, 3, 4) for rank in range(2)]
    with embank.open() as store, ThreadPoolExecutor(1) as pool:
        options = {"optimizer": "adam", "initializer": 0.0}
        table = store.create_table("t", 4, device="cuda:0", shards=1, **options)
        twin = store.create_table("twin", 4, device="cpu", **options)

        def push(rank, pair):
            return store._push({"t": pair}, None, None, None, True, round=(1, rank, 2))

        from_host = pool.submit(push, 0, (IDS[0], gradients[0]))
        on_gpu = tuple(torch.from_numpy(each[1]).to(cuda) for each in (IDS, gradients))
        assert push(1, on_gpu) == from_host.result()
        ids = np.concatenate(IDS)
        twin.push(ids, np.concatenate(gradients))
        assert_same_bits(table.pull(ids), twin.pull(ids))
