"""A parameter server on torch.distributed.rpc, over TCP or through shared memory.

The client sends each distinct id once. It cuts the tables into groups, and overlaps their calls.
"""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.distributed import rpc

from contenders import Contender, Setting
from embank._bench.model import initial_matrix
from embank._bench.workloads import Floats, Ids, Workload
from peers import servers
from peers.tensors import THREADS, Distinct, TorchContender, adagrad_change

_state: dict[str, torch.Tensor] = {}


def _join(name: str, rank: int, transport: str) -> None:
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    # They meet through a file, because PyTorch's TCP store would listen on every interface.
    # The channel "basic" puts tensors on the transport. On one host, "cma" is no faster than that.
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=Path("meeting").absolute().as_uri(),
        num_worker_threads=THREADS[-1],
        rpc_timeout=300,
        _transports=[transport],
        _channels=["basic"],
    )
    rpc.init_rpc(name, rank=rank, world_size=2, rpc_backend_options=options)  # type: ignore[no-untyped-call]


def serve(workload: Workload, transport: str) -> None:
    _state["rows"] = initial_matrix(workload)
    if workload.kind == "step":
        _state["sums"] = torch.zeros_like(_state["rows"])
    _join("server", 0, transport)
    rpc.shutdown()


def _pull(ids: torch.Tensor, threads: int) -> torch.Tensor:
    _set_threads(threads)
    return _state["rows"].index_select(0, ids)


def _push(ids: torch.Tensor, grads: torch.Tensor, threads: int) -> None:
    _set_threads(threads)
    sums = _state["sums"].index_select(0, ids)
    _state["rows"].index_add_(0, ids, adagrad_change(sums, grads))
    _state["sums"].index_copy_(0, ids, sums)


def _set_threads(threads: int) -> None:
    """Runs in every call, because the setting holds only for the pool thread that made it."""
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)


class _Client(TorchContender):
    def use(self, setting: Setting) -> None:
        super().use(setting)
        self._threads, self._groups = setting["threads"], setting["groups"]

    def _ask(self, function: Any, *tensors: torch.Tensor) -> Any:
        return rpc.rpc_async("server", function, args=(*tensors, self._threads))


class RpcStep(_Client):
    def __init__(self, workload: Workload) -> None:
        groups = sorted({min(count, workload.tables) for count in (2, 4, 7)})
        self.settings = tuple({"threads": 1, "groups": count} for count in groups)
        self._starts = workload.table_starts()
        self._grads = torch.tensor(workload.gradients())

    def _pull(self, batch: Ids) -> tuple[list[torch.Tensor], list[Distinct]]:
        groups, answers = [], []
        for ids in np.array_split(batch + self._starts, self._groups):
            groups.append(Distinct(ids))
            answers.append(self._ask(_pull, groups[-1].ids))
        pairs = zip(groups, answers, strict=True)
        return [group.repeated(answer.wait()) for group, answer in pairs], groups

    def pull(self, batch: Ids) -> list[torch.Tensor]:
        return self._pull(batch)[0]

    def run(self, batch: Ids) -> list[torch.Tensor]:
        rows, groups = self._pull(batch)
        answers = [
            self._ask(_push, group.ids, group.summed(grads.flatten(0, 1)))
            for group, grads in zip(groups, self._grads.tensor_split(self._groups), strict=True)
        ]
        for answer in answers:
            answer.wait()
        return rows

    def as_array(self, rows: list[torch.Tensor]) -> Floats:
        return torch.cat(rows).numpy()


class RpcLookup(_Client):
    settings = (
        *({"threads": count, "groups": 1} for count in THREADS),
        {"threads": 1, "groups": 4},
    )

    def pull(self, batch: Ids) -> Any:
        if self._groups == 1:
            return self._ask(_pull, torch.from_numpy(batch)).wait()
        # Copies, because a view would be sent with all of its storage.
        parts = [part.clone() for part in torch.from_numpy(batch).chunk(self._groups)]
        return torch.cat([answer.wait() for answer in [self._ask(_pull, ids) for ids in parts]])


def start(workload: Workload, transport: str = "uv") -> Contender:
    servers.start_python(__name__, workload, transport)
    _join("client", 1, transport)
    return RpcStep(workload) if workload.kind == "step" else RpcLookup()
