"""The same model and data in plain PyTorch, to compare with."""

from argparse import Namespace

import numpy as np
import torch
from torch import nn

import embank
from dlrm import criteo
from dlrm.model import ADAGRAD, COLUMNS, DLRM, embeddings_in
from dlrm.training import all_batches


class PlainEmbeddings(nn.Module):
    """`nn.Embedding` needs each column's vocabulary first. Its rows start as embank's do."""

    def __init__(self, options: Namespace) -> None:
        super().__init__()
        batches = criteo.batches(options.files, 65_536)
        ids = np.concatenate([criteo.parse(lines).ids for lines in batches])
        self.vocabularies = {}
        self.tables = nn.ModuleDict()
        with embank.open() as store:
            untrained = embeddings_in(store, options.dim).tables
            for column, values in zip(COLUMNS, ids.T, strict=True):
                vocabulary = np.union1d(values, [criteo.MISSING])  # MISSING sorts first.
                rows = torch.from_numpy(untrained[column].pull(vocabulary))
                rows[0] = 0
                self.vocabularies[column] = torch.from_numpy(vocabulary)
                self.tables[column] = nn.Embedding(
                    len(rows), options.dim, padding_idx=0, sparse=True, _weight=rows
                )

    def forward(self, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {
            column: self.tables[column](
                torch.searchsorted(self.vocabularies[column], ids.contiguous())
            )
            for column, ids in inputs.items()
        }


def plain_losses(options: Namespace) -> list[float]:
    # Off is the default, but sparse Adagrad warns unless it is said.
    torch.sparse.check_sparse_tensor_invariants.disable()  # type: ignore[no-untyped-call]
    model = DLRM(PlainEmbeddings(options), options.dim)
    optimizer = torch.optim.Adagrad(
        model.parameters(), ADAGRAD.lr, initial_accumulator_value=ADAGRAD.initial_accumulator
    )
    losses = []
    for lines in all_batches(options):
        optimizer.zero_grad()
        loss = model.total_loss(criteo.parse(lines)) / len(lines)
        torch.autograd.backward(loss)
        optimizer.step()
        losses.append(loss.item())
    return losses
