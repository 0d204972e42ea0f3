"""The model of the peer PyTorch with its tables in a store."""

from collections.abc import Sequence
from typing import Any

import torch

import embank
import embank.torch
from embank._bench.model import Model, ModelTrainer
from embank._bench.workloads import Trainer, Workload
from peers.tensors import ModelContender


class CollectionModel(torch.nn.Module):
    def __init__(self, store: embank.Store, workload: Workload) -> None:
        super().__init__()
        self._names = workload.table_names()
        tables = dict.fromkeys(self._names, workload.dim)
        self.tables = embank.torch.EmbeddingCollection(store, tables)
        workload.fill(store, self._names)

    def forward(self, batch: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return list(self.tables(dict(zip(self._names, batch, strict=True))).values())


class EmbankLayers(ModelContender):
    def __init__(self, store: embank.Store, workload: Workload) -> None:
        if workload.variant == "collection":
            model = CollectionModel(store, workload)
        else:
            model = embank.torch.convert(Model(workload), store)
        super().__init__(ModelTrainer(model, workload))
        self._reader = Trainer(store, store.tables(), workload)

    def pull(self, batch: Any) -> embank.Pulled:
        return self._reader.pull(torch.stack(batch).flatten(1).numpy())
