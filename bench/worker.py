"""The process of one contender. It does nothing until processes.py sends it a call."""

import ctypes
import importlib
import itertools
import os
import shutil
import signal
import sys
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from contenders import LeftOutError, Setting, System
from embank._bench.workloads import Floats, Ids, Workload
from peers import servers

LONGEST_WAIT_FOR_QUIET = 2.0


class Round(NamedTuple):
    """In seconds, on the clock that all processes share."""

    start: float
    end: float
    cpu: float  # The CPU time of the contender and its server together.
    server_cpu: float
    calls: list[float]


def cpu_seconds(pid: int) -> float:
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return time.clock_gettime(clock.value)


def _server_cpu_seconds() -> float:
    return sum(cpu_seconds(server.pid) for server in servers.running)


def _all_cpu_seconds() -> float:
    return time.process_time() + _server_cpu_seconds()


class Worker:
    def start(self, system: System, workload: Workload) -> dict[str, Any]:
        if system.program and not shutil.which(system.program):
            return {"left_out": f"{system.program} is not installed"}
        unpaced = True
        if system.networked and system.role != "embank":
            servers.enter_own_network()
            unpaced = servers.congestion_control() != "bbr"
        try:
            module = importlib.import_module(f"peers.{system.module}")
            self._contender = contender = module.start(workload, **system.options)
        except ModuleNotFoundError as error:
            return {"left_out": f"{error.name} is not installed"}
        except LeftOutError as error:
            return {"left_out": str(error)}
        self._workload = workload
        facts = {name: getattr(contender, name) for name in ("version", "settings", "address")}
        return facts | {"unpaced": unpaced}

    def load(self, batches: list[Ids], setting: Setting) -> None:
        self._contender.use(setting)
        self._batches = [self._contender.prepare(batch) for batch in batches]
        self._probe = self._contender.prepare(self._workload.probe(batches[-1]))

    def run(self) -> Round:
        """The clock stops only when a pull has seen the last push."""
        run, clock = self._contender.run, time.perf_counter
        self._contender.pull(self._probe)  # Wakes its threads.
        cpu, server_cpu = _all_cpu_seconds(), _server_cpu_seconds()
        marks = [clock()]
        for batch in self._batches:
            run(batch)
            marks.append(clock())
        if self._workload.kind == "step":
            self._contender.pull(self._probe)
        end = clock()
        calls = [after - before for before, after in itertools.pairwise(marks)]
        cpu, server_cpu = _all_cpu_seconds() - cpu, _server_cpu_seconds() - server_cpu
        return Round(marks[0], end, cpu, server_cpu, calls)

    def await_quiet(self) -> bool:
        """Threads that spin after their work would take time from the next contender."""
        deadline = time.monotonic() + LONGEST_WAIT_FOR_QUIET
        while time.monotonic() < deadline:
            before = _all_cpu_seconds()
            time.sleep(0.02)
            if _all_cpu_seconds() - before < 0.001:
                return True
        return False

    def rows(self, batch: Ids) -> Floats | None:
        """The rows that the timed operation itself gives, so it cannot skip work unnoticed."""
        contender = self._contender
        rows: Floats | None = contender.as_array(contender.run(contender.prepare(batch)))
        return None if rows is None else rows.reshape(-1, self._workload.dim)


def main() -> None:
    driver, worker = Connection(int(sys.argv[1])), Worker()
    try:
        while True:
            method, arguments = driver.recv()
            driver.send(getattr(worker, method)(*arguments))
    except (EOFError, BrokenPipeError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os.killpg(os.getpid(), signal.SIGKILL)  # Its servers too, even if the driver died.
