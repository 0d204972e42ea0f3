"""torch's layers on a checkpoint, with ids on a GPU."""

import torch

from cuda_checks import assert_close
from embank.torch import Embedding, EmbeddingBag


def test_a_checkpoints_rows_arrive_on_the_gpu_of_their_ids(embedded, cuda):
    store, rows, ids = (
        embedded.open(),
        torch.arange(24.0).view(6, 4),
        torch.tensor([[1, 2], [5, 0]]),
    )
    store.create_table("t", 4).assign(range(6), rows)
    view = store.at(store.checkpoint())
    for kind, expected in (Embedding, rows[ids]), (EmbeddingBag, rows[ids].mean(1)):
        output = kind(view, "t", 4)(ids.to(cuda))
        assert output.is_cuda
        assert not output.requires_grad
        assert_close(output.cpu(), expected)
