"""The process of one contender. It does nothing until processes.py sends it a call."""

import ctypes
import importlib
import itertools
import os
import shutil
import signal
import statistics
import sys
import time
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from contenders import LeftOutError, Setting, System
from embank._bench.workloads import Floats, Ids, Workload
from peers import servers

LONGEST_WAIT_FOR_QUIET = 2.0
STEPS_PER_STATUS = 20


class Round(NamedTuple):
    """In seconds, on the clock that all processes share."""

    start: float
    end: float
    cpu: float  # The CPU time of the contender and its server together.
    server_cpu: float
    calls: list[float]
    log_growth: int  # In bytes. It is too small if a checkpoint has emptied the log meanwhile.


class LongRun(NamedTuple):
    steps: int
    seconds: float
    checkpoints: int  # Those that were completed during the run.
    log_bytes: float  # For a step.


def bytes_logged(growths: Sequence[int], steps: int) -> float:
    """For one step, from how much the log grew in several spans of so many `steps`."""
    return statistics.median([one for one in growths if one > 0] or [0]) / steps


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
        if system.spins:  # If the driver dies while this is stopped, it must wake up to end.
            set_parent_death_signal = 1
            ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGCONT, 0, 0, 0)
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

    def _storage(self) -> tuple[int, int | None]:
        """The size of the log, and the version of the newest checkpoint."""
        if (store := self._contender.logging_store) is None:
            return 0, None
        storage = store.status()["storage"]
        return storage["log_bytes"], storage["checkpoint_version"]

    def run(self) -> Round:
        """The clock stops only when a pull has seen the last push."""
        run, clock = self._contender.run, time.perf_counter
        log_bytes, _ = self._storage()
        self._contender.pull(self._probe)  # Wakes its threads.
        cpu, server_cpu = _all_cpu_seconds(), _server_cpu_seconds()
        marks = [clock()]
        for batch in self._batches:
            run(batch)
            marks.append(clock())
        if self._workload.trains:
            self._contender.pull(self._probe)
        end = clock()
        calls = [after - before for before, after in itertools.pairwise(marks)]
        cpu, server_cpu = _all_cpu_seconds() - cpu, _server_cpu_seconds() - server_cpu
        return Round(marks[0], end, cpu, server_cpu, calls, self._storage()[0] - log_bytes)

    def run_long(self, most_steps: float, most_checkpoints: float, most_seconds: float) -> LongRun:
        """Runs steps without a pause, until it reaches one of the three bounds.

        The tables must have the same hot ids. Each step hands every line of ids on to the next
        table, so that few batches give each table fresh ids for long, as an increment's size needs.
        """
        lines, tables = np.concatenate(self._batches), self._workload.tables
        batches = itertools.cycle(lines[at : at + tables] for at in range(len(lines) - tables + 1))
        size, version = self._storage()
        sizes, versions, steps, start = [size], {version}, 0, time.perf_counter()
        while (
            steps < most_steps
            and len(versions) - 1 < most_checkpoints
            and time.perf_counter() - start < most_seconds
        ):
            for batch in itertools.islice(batches, STEPS_PER_STATUS):
                self._contender.run(batch)
            steps += STEPS_PER_STATUS
            size, version = self._storage()
            sizes.append(size)
            versions.add(version)
        self._contender.pull(self._probe)
        seconds = time.perf_counter() - start
        growths = [after - before for before, after in itertools.pairwise(sizes)]
        return LongRun(steps, seconds, len(versions) - 1, bytes_logged(growths, STEPS_PER_STATUS))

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
