"""PyTorch in process: stock layers and optimizers for a step, `index_select` for a lookup."""

from typing import Any

import torch

from contenders import Contender
from embank._bench.model import Model, ModelTrainer, initial_matrix
from embank._bench.workloads import Ids, Workload
from peers.tensors import ModelContender, TorchContender


class SparseTrainer(ModelTrainer):
    def clip(self, max_norm: float) -> None:
        """torch's own function refuses sparse gradients, and dense ones would be far slower."""
        values = []
        for weight in self.model.parameters():
            assert weight.grad is not None
            weight.grad = weight.grad.coalesce()
            values.append(weight.grad._values())
        factor = (max_norm / (torch.nn.utils.get_total_norm(values) + 1e-6)).clamp(max=1)
        torch._foreach_mul_(values, factor)


class Gather(TorchContender):
    def __init__(self, workload: Workload) -> None:
        self._rows = initial_matrix(workload)

    def prepare(self, batch: Ids) -> torch.Tensor:
        return torch.from_numpy(batch)

    def pull(self, batch: Any) -> torch.Tensor:
        return self._rows.index_select(0, batch)

    run = pull


def start(workload: Workload) -> Contender:
    if workload.trains:
        return ModelContender(SparseTrainer(Model(workload), workload))
    return Gather(workload)
