"""The systems that run the workloads, and what each must offer. Their code is in peers/."""

import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from embank import Store
from embank._bench.workloads import Floats, Ids

# FBGEMM loads only beside the release of PyTorch that it was built for. See scripts/setup.
_FBGEMM_VENV = Path(__file__).resolve().parents[1] / "build/fbgemm-venv/bin"
FBGEMM_PYTHON = shutil.which("python", path=_FBGEMM_VENV) or sys.executable

Setting = Mapping[str, int]


class Contender:
    """One system with a workload's initial rows. A module in peers/ makes it with `start`."""

    version = ""
    settings: Sequence[Setting] = ({},)  # All are tried, and the fastest is timed.
    address: str | None = None  # Where more clients can connect.
    logging_store: Store | None = None  # Its store, if that keeps a log.

    def use(self, setting: Setting) -> None:
        pass

    def prepare(self, batch: Ids) -> Any:
        """What `pull` and `run` get. Not timed, so only a limit may do more than make views."""
        return batch

    def pull(self, batch: Any) -> Any:
        """A row for every id, after every earlier push, in the form that the system gives."""
        raise NotImplementedError

    def run(self, batch: Any) -> Any:
        """One timed operation. Gives the rows that it pulled."""
        return self.pull(batch)

    def as_array(self, rows: Any) -> Floats | None:
        """What `run` gave, in the order of the ids. None if it computes no rows."""
        return np.asarray(rows)


@dataclass(frozen=True)
class System:
    name: str
    module: str
    role: Literal["embank", "peer", "limit"]
    networked: bool = False
    spins: bool = False  # It polls even while idle, so it is stopped between its turns.
    program: str | None = None  # The system is left out if this is not installed.
    python: str = sys.executable
    options: Mapping[str, object] = field(default_factory=dict, hash=False)  # For its `start`.


def with_log(system: System) -> System:
    """The same store with a data directory, and so with the write-ahead log."""
    return replace(system, name=f"{system.name}, log", options={**system.options, "log": True})


def on_nodes(system: System, count: int) -> System:
    options = {**system.options, "nodes": count}
    return replace(system, name=f"{system.name}, {count} nodes", options=options)


EMBEDDED = System("embank, embedded", "embank_store", "embank")
_NODE = replace(EMBEDDED, networked=True)
HOST = replace(_NODE, name="embank, same host", options={"over": "shared memory"})
TCP = replace(_NODE, name="embank, TCP", options={"over": "tcp"})
TLS = replace(_NODE, name="embank, TLS", program="openssl", options={"over": "tls"})
HOST_LOG, TCP_LOG = with_log(HOST), with_log(TCP)

PYTORCH = System("PyTorch", "pytorch", "peer")
FBGEMM = System("FBGEMM", "fbgemm", "peer", python=FBGEMM_PYTHON)
RPC_TCP = System("torch RPC, TCP", "torch_rpc", "peer", True)
RPC_HOST = replace(RPC_TCP, name="torch RPC, same host", spins=True, options={"transport": "shm"})
REDIS_TCP = System("Redis, TCP", "redis_values", "peer", True, program="redis-server")
REDIS_HOST = replace(REDIS_TCP, name="Redis, same host", options={"same_host": True})

OTHERS: dict[str, Sequence[System]] = {
    "pytorch": [PYTORCH],
    "fbgemm": [FBGEMM],
    "rpc": [RPC_HOST, RPC_TCP],
    "tensorflow": [System("TensorFlow, TCP", "tensorflow_server", "peer", True)],
    "redis": [REDIS_HOST, REDIS_TCP],
    "gather": [System("index_select", "pytorch", "limit")],
    "copy": [System("plain copy", "plain_copy", "limit")],
    "tcp": [System("raw TCP", "raw_tcp", "limit", True)],
}


class LeftOutError(Exception):
    """Raised by `start` if the system cannot run on this machine. The text says why."""
