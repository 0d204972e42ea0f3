"""The systems that run the workloads, and what each must offer. Their code is in peers/."""

import functools
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from embank._bench.workloads import Floats, Ids, Workload

# FBGEMM loads only beside the release of PyTorch that it was built for. See scripts/setup.
FBGEMM_PYTHON = Path(__file__).resolve().parents[1] / "build/fbgemm-venv/bin/python"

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
    packages: tuple[str, ...] = ()
    program: str | None = None
    python: str = sys.executable
    options: Mapping[str, str] = field(default_factory=dict, hash=False)

    def why_not(self, workload: Workload) -> str | None:
        if self.program and not shutil.which(self.program):
            return f"{self.program} is not installed"
        if missing := _missing(self.python, self.packages):
            return f"{missing} is not installed"
        if self is FBGEMM and workload.optimizer == "adam":
            return "it has no Adam on the CPU"
        return None


@functools.cache
def _missing(python: str, packages: tuple[str, ...]) -> str:
    code = (
        "import importlib.util as u, sys; print(*(p for p in sys.argv[1:] if not u.find_spec(p)))"
    )
    found = subprocess.run([python, "-c", code, *packages], capture_output=True, text=True)
    return next(iter(found.stdout.split() if found.returncode == 0 else packages), "")


EMBEDDED = System("embank, embedded", "embank_store", "embank")
TCP = System("embank, TCP", "embank_store", "embank", True, options={"over": "tcp"})
TLS = System("embank, TLS", "embank_store", "embank", True, (), "openssl", options={"over": "tls"})
PYTORCH = System("PyTorch", "pytorch", "peer", packages=("torch",))
FBGEMM = System(
    "FBGEMM",
    "fbgemm",
    "peer",
    packages=("fbgemm_gpu",),
    python=str(FBGEMM_PYTHON) if FBGEMM_PYTHON.exists() else sys.executable,
)
TORCH_RPC = System("torch RPC server", "torch_rpc", "peer", True, ("torch",))
TENSORFLOW = System("TensorFlow server", "tensorflow_server", "peer", True, ("tensorflow",))
REDIS = System("Redis", "redis_values", "peer", True, ("redis", "hiredis", "torch"), "redis-server")
GATHER = System("index_select", "pytorch", "limit", packages=("torch",))
COPY = System("plain copy", "plain_copy", "limit")
RAW_TCP = System("raw TCP", "raw_tcp", "limit", True)

# The other systems, by the names that --peers takes.
OTHERS = {
    "pytorch": PYTORCH,
    "fbgemm": FBGEMM,
    "rpc": TORCH_RPC,
    "tensorflow": TENSORFLOW,
    "redis": REDIS,
    "gather": GATHER,
    "copy": COPY,
    "tcp": RAW_TCP,
}


class LeftOutError(Exception):
    """Raised by `start` if the system cannot run on this machine. The text says why."""
