"""FBGEMM's table-batched embeddings on the CPU, with the optimizer fused into the backward pass."""

import functools
import importlib.metadata

import torch

from contenders import Contender, LeftOutError
from peers.tensors import TorchContender
from workloads import ADAGRAD_EPS, LR, Floats, Ids, Workload


class Fbgemm(TorchContender):
    """On the CPU it only pools, so a single id is a bag of one."""

    def __init__(self, workload: Workload) -> None:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

        self._workload, step = workload, workload.kind == "step"
        table = workload.rows, workload.dim, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU
        self._tables = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [table] * workload.tables,
            optimizer=ops.OptimType.EXACT_ADAGRAD if step else ops.OptimType.EXACT_SGD,
            learning_rate=LR,
            eps=ADAGRAD_EPS,
            stochastic_rounding=False,
            pooling_mode=ops.PoolingMode.SUM,
        )
        weights = self._tables.split_embedding_weights()
        for number, first, rows in workload.initial_rows():
            weights[number][first : first + len(rows)] = torch.from_numpy(rows)
        # In its own layout, which has the tables side by side.
        self._grads = torch.tensor(workload.gradients()).transpose(0, 1).flatten(1).contiguous()
        self._offsets = functools.cache(lambda count: torch.arange(0, count + 1, workload.bag))
        torch.set_grad_enabled(step)
        self.version = f"FBGEMM {importlib.metadata.version('fbgemm-gpu-cpu')} on {self.version}"

    def pull(self, batch: Ids) -> torch.Tensor:
        rows: torch.Tensor = self._tables(
            torch.from_numpy(batch.ravel()), self._offsets(batch.size)
        )
        return rows

    def run(self, batch: Ids) -> torch.Tensor:
        rows = self.pull(batch)
        if self._workload.kind == "step":
            torch.autograd.backward(rows, self._grads)
        return rows

    def as_array(self, rows: torch.Tensor) -> Floats:
        return rows.detach().view(len(rows), self._workload.tables, -1).transpose(0, 1).numpy()


def start(workload: Workload) -> Contender:
    try:
        importlib.import_module("fbgemm_gpu")
    except Exception as error:
        raise LeftOutError(f"it does not load beside PyTorch {torch.__version__}") from error
    return Fbgemm(workload)
