"""FBGEMM's table-batched embeddings on the CPU, with the optimizer fused into the backward pass.

Its CPU operators use one core whatever PyTorch's setting, so each core gets a thread and a module
of its own. A module has its tables in one matrix, and takes 32-bit ids: both are a little faster.
"""

import functools
import importlib.metadata
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from contenders import Contender, LeftOutError, Setting
from embank._bench.workloads import ADAGRAD_EPS, LR, Floats, Ids, Workload
from peers.tensors import THREADS, TorchContender


class _Module:
    """Some of the tables. On the CPU, FBGEMM only pools, so a single id is a bag of one."""

    def __init__(self, workload: Workload, tables: int) -> None:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

        step = workload.trains
        shape = tables * workload.rows, workload.dim
        self._module = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [(*shape, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)],
            optimizer=ops.OptimType.EXACT_ADAGRAD if step else ops.OptimType.EXACT_SGD,
            learning_rate=LR,
            eps=ADAGRAD_EPS,
            stochastic_rounding=False,
            embedding_table_index_type=torch.int32,
            embedding_table_offset_type=torch.int32,
        )
        self.tables = list(self._module.split_embedding_weights()[0].split(workload.rows))
        self._starts = workload.table_starts()[:tables].astype(np.int32)
        self._offsets = functools.cache(
            lambda count: torch.arange(0, count + 1, workload.bag, dtype=torch.int32)
        )

    def forward(self, batch: Ids) -> torch.Tensor:
        ids = torch.from_numpy(np.add(batch, self._starts, dtype=np.int32).ravel())
        rows: torch.Tensor = self._module(ids, self._offsets(batch.size))
        return rows


class _Fbgemm(Contender):
    settings = TorchContender.settings

    def __init__(self, workload: Workload) -> None:
        torch.set_num_threads(1)
        parts = np.array_split(range(workload.tables), min(workload.tables, THREADS[-1]))
        self._modules = [_Module(workload, len(part)) for part in parts]
        tables = [table for module in self._modules for table in module.tables]
        for number, first, rows in workload.initial_rows():
            tables[number][first : first + len(rows)] = torch.from_numpy(rows)
        self._pool = ThreadPoolExecutor(
            THREADS[-1], initializer=torch.set_num_threads, initargs=(1,)
        )
        release = importlib.metadata.version("fbgemm-gpu-cpu")
        self.version = f"FBGEMM {release} on {TorchContender.version}"

    def use(self, setting: Setting) -> None:
        self._threads = setting["threads"]

    def _each(self, function: Callable[..., Any], *arguments: Sequence[Any]) -> list[Any]:
        calls = list(zip(*arguments, strict=True))
        if self._threads == 1:
            return [function(*call) for call in calls]
        others = [self._pool.submit(function, *call) for call in calls[1:]]
        return [function(*calls[0]), *(other.result() for other in others)]

    def as_array(self, rows: list[torch.Tensor]) -> Floats:
        return torch.cat(rows).detach().numpy()


class FbgemmStep(_Fbgemm):
    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        parts = np.array_split(workload.gradients(), len(self._modules))
        self._grads = [torch.tensor(part).flatten(0, 1) for part in parts]

    def pull(self, batch: Ids) -> list[torch.Tensor]:
        return self._each(_Module.forward, self._modules, np.array_split(batch, len(self._modules)))

    def run(self, batch: Ids) -> list[torch.Tensor]:
        rows = self.pull(batch)
        self._each(torch.autograd.backward, rows, self._grads)
        return rows


class FbgemmLookup(_Fbgemm):
    def pull(self, batch: Ids) -> list[torch.Tensor]:
        forward = self._modules[0].forward
        if self._threads == 1:
            return [forward(batch)]
        return self._each(forward, np.array_split(batch, self._threads))


def start(workload: Workload) -> Contender:
    if workload.optimizer == "adam":
        raise LeftOutError("it has no Adam on the CPU")
    try:
        importlib.import_module("fbgemm_gpu")
    except ModuleNotFoundError:
        raise
    except Exception as error:
        raise LeftOutError(f"it does not load beside PyTorch {torch.__version__}") from error
    torch.set_grad_enabled(workload.trains)
    return (FbgemmStep if workload.trains else FbgemmLookup)(workload)
