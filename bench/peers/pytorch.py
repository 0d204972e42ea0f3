"""PyTorch in process: stock layers and optimizers for a step, `index_select` for a lookup."""

from typing import Any

import torch

from contenders import Contender
from embank._bench.workloads import ADAGRAD_EPS, ADAM_EPS, LR, Floats, Ids, Workload
from peers.tensors import TorchContender, initial_matrix


class TorchStep(TorchContender):
    def __init__(self, workload: Workload) -> None:
        torch.sparse.check_sparse_tensor_invariants.disable()  # type: ignore[no-untyped-call]
        shape, self._bag = (workload.rows, workload.dim), workload.bag
        self._tables = [
            torch.nn.Embedding(*shape, sparse=True, _weight=rows)
            if workload.bag == 1
            else torch.nn.EmbeddingBag(*shape, mode="sum", sparse=True, _weight=rows)
            for rows in initial_matrix(workload).split(workload.rows)  # type: ignore[no-untyped-call]
        ]
        weights = [table.weight for table in self._tables]
        self._optimizer: torch.optim.Optimizer = (
            torch.optim.SparseAdam(weights, lr=LR, eps=ADAM_EPS)
            if workload.optimizer == "adam"
            else torch.optim.Adagrad(weights, lr=LR, eps=ADAGRAD_EPS)
        )
        self._grads = list(torch.tensor(workload.gradients()))

    def pull(self, batch: Ids) -> list[torch.Tensor]:
        ids = torch.from_numpy(batch)
        if self._bag > 1:
            ids = ids.view(len(batch), -1, self._bag)
        return [table(one) for table, one in zip(self._tables, ids, strict=True)]

    def run(self, batch: Ids) -> list[torch.Tensor]:
        self._optimizer.zero_grad()
        rows = self.pull(batch)
        torch.autograd.backward(rows, self._grads)
        self._optimizer.step()
        return rows

    def as_array(self, rows: list[torch.Tensor]) -> Floats:
        return torch.stack(rows).detach().numpy()


class Gather(TorchContender):
    def __init__(self, workload: Workload) -> None:
        self._rows = initial_matrix(workload)

    def prepare(self, batch: Ids) -> torch.Tensor:
        return torch.from_numpy(batch)

    def pull(self, batch: Any) -> torch.Tensor:
        return self._rows.index_select(0, batch)

    run = pull


def start(workload: Workload) -> Contender:
    return (TorchStep if workload.kind == "step" else Gather)(workload)
