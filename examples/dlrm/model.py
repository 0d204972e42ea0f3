"""The DLRM of Naumov et al. (2019). Its embeddings are a module of embank's or of torch's."""

import torch
from torch import nn

import embank
from dlrm.criteo import CATEGORIES, MISSING, NUMBERS, Batch
from embank.torch import EmbeddingCollection, Feature

COLUMNS = [f"C{number + 1}" for number in range(CATEGORIES)]
ADAGRAD = embank.Adagrad(lr=0.02, initial_accumulator=1e-4)
HIDDEN = 64


def embeddings_in(store: embank.Store, dim: int, admit_after: int = 1) -> EmbeddingCollection:
    """A table for each column. Categories are their own ids, so there is no vocabulary to build."""
    return EmbeddingCollection(
        store,
        tables=dict.fromkeys(COLUMNS, dim),
        features={column: Feature(column, padding_idx=MISSING) for column in COLUMNS},
        optimizer=ADAGRAD,
        initializer=embank.Uniform(-0.05, 0.05),
        admit_after=admit_after,
    )


class DLRM(nn.Module):
    def __init__(self, embeddings: nn.Module, dim: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embeddings = embeddings
        self.pairs = torch.triu_indices(CATEGORIES + 1, CATEGORIES + 1, offset=1)
        self.bottom = nn.Sequential(
            nn.Linear(NUMBERS, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, dim), nn.ReLU()
        )
        self.top = nn.Sequential(
            nn.Linear(dim + self.pairs.shape[1], HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1)
        )

    def forward(self, numbers: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        dense = self.bottom(numbers)
        rows = self.embeddings(dict(zip(COLUMNS, ids.unbind(1), strict=True)))
        vectors = torch.stack([dense, *rows.values()], dim=1)
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        logits: torch.Tensor = self.top(torch.cat([dense, products], dim=1))
        return logits.squeeze(1)

    def total_loss(self, batch: Batch) -> torch.Tensor:
        labels, numbers, ids = map(torch.from_numpy, batch)
        logits = self(numbers, ids)
        return nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum")
