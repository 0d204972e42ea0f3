"""What the peers that compute with PyTorch share."""

import os

import torch

from contenders import Contender, Setting
from workloads import ADAGRAD_EPS, LR, Workload

THREADS = sorted({1, len(os.sched_getaffinity(0))})


class TorchContender(Contender):
    version = f"PyTorch {torch.__version__}"
    settings = tuple({"threads": count} for count in THREADS)

    def use(self, setting: Setting) -> None:
        torch.set_num_threads(setting["threads"])


def initial_matrix(workload: Workload) -> torch.Tensor:
    """All tables, one after the other."""
    matrix = torch.empty(workload.tables * workload.rows, workload.dim)
    for table, first, rows in workload.initial_rows():
        start = table * workload.rows + first
        matrix[start : start + len(rows)] = torch.from_numpy(rows)
    return matrix


def summed(grads: torch.Tensor, places: torch.Tensor, count: int) -> torch.Tensor:
    """A gradient for each of `count` distinct ids. `places` says to which each one belongs."""
    return torch.zeros(count, grads.shape[1]).index_add_(0, places, grads)


def adagrad_change(sums: torch.Tensor, grads: torch.Tensor) -> torch.Tensor:
    """Updates `sums`, and turns `grads` into what the rows must gain."""
    return grads.div_(sums.addcmul_(grads, grads).sqrt().add_(ADAGRAD_EPS)).mul_(-LR)
