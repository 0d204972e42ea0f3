"""The systems that run the workloads, and what each must offer. Their code is in peers/."""

import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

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

    def use(self, setting: Setting) -> None:
        pass

    def prepare(self, batch: Ids) -> Any:
        """What `pull` and `run` get. It is not timed, so only a limit may do work here."""
        return batch

    def pull(self, batch: Ids) -> Any:
        """A row for every id, after every earlier push, in the form that the system gives."""
        raise NotImplementedError

    def run(self, batch: Ids) -> Any:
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
    program: str | None = None  # The system is left out if this is not installed.
    python: str = sys.executable
    options: Mapping[str, object] = field(default_factory=dict, hash=False)  # For its `start`.


EMBEDDED = System("embank, embedded", "embank_store", "embank")
TCP = System("embank, TCP", "embank_store", "embank", True, options={"over": "tcp"})
TLS = System("embank, TLS", "embank_store", "embank", True, "openssl", options={"over": "tls"})

OTHERS = {
    "pytorch": System("PyTorch", "pytorch", "peer"),
    "fbgemm": System("FBGEMM", "fbgemm", "peer", python=FBGEMM_PYTHON),
    "rpc": System("torch RPC server", "torch_rpc", "peer", True),
    "tensorflow": System("TensorFlow server", "tensorflow_server", "peer", True),
    "redis": System("Redis", "redis_values", "peer", True, "redis-server"),
    "gather": System("index_select", "pytorch", "limit"),
    "copy": System("plain copy", "plain_copy", "limit"),
    "tcp": System("raw TCP", "raw_tcp", "limit", True),
}


class LeftOutError(Exception):
    """Raised by `start` if the system cannot run on this machine. The text says why."""
