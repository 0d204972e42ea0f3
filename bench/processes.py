"""Starts each contender in a process of its own, and leaves none behind."""

import contextlib
import ctypes
import functools
import multiprocessing
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import embank
from contenders import Setting, System
from embank._bench.workloads import Workload

LONGEST_CALL = 300.0

# FBGEMM's own environment lacks embank, which has the workloads. Its own PyTorch must come first.
PACKAGES = str(Path(embank.__file__).parents[1])
WORKER = f"import sys; sys.path.append({PACKAGES!r}); import worker; worker.main()"

# Other systems get huge pages and an allocator that keeps freed memory. embank runs untuned.
TUNED = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.arena_max=1:glibc.malloc.mmap_max=0"
    ":glibc.malloc.trim_threshold=4294967296",
}


class BenchError(Exception):
    pass


class Process:
    """A worker.py, and the servers that it starts: one process group, with one scratch folder."""

    version: str
    settings: list[Setting]
    address: str | None
    unpaced: bool

    def __init__(self, system: System, workload: Workload, stack: contextlib.ExitStack) -> None:
        self.system, self.workload = system, workload
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="embank-bench-"))
        self._log = Path(scratch) / "output"
        self.pipe, theirs = multiprocessing.Pipe()
        stack.enter_context(self.pipe)
        environment = os.environ | {"TMPDIR": scratch, "OPENBLAS_NUM_THREADS": "1"}
        environment |= {"PYTHONPATH": str(Path(__file__).resolve().parent)}
        with theirs, self._log.open("w") as log:
            self._process = subprocess.Popen(
                [system.python, "-c", WORKER, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=scratch,
                env=environment if system.role == "embank" else environment | TUNED,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
            stack.callback(self._kill)
        self.send("start", system, workload)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def _kill(self) -> None:
        self._signal(signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            while True:
                os.waitpid(-self._process.pid, 0)
        self._process.wait()

    def send(self, method: str, *arguments: Any) -> None:
        if self.system.spins:
            self._signal(signal.SIGCONT)
        with contextlib.suppress(ConnectionError):  # `receive` reports it.
            self.pipe.send((method, arguments))

    def receive(self) -> Any:
        if not self.pipe.poll(LONGEST_CALL):
            raise BenchError(f"{self.system.name} gave no answer in {LONGEST_CALL:.0f} s")
        try:
            answer = self.pipe.recv()
        except (EOFError, ConnectionError):
            output = self._log.read_text(errors="replace")[-3000:] or "It may be out of memory."
            raise BenchError(f"{self.system.name} failed:\n{output}") from None
        if self.system.spins:
            self._signal(signal.SIGSTOP)
        return answer

    def call(self, method: str, *arguments: Any) -> Any:
        self.send(method, *arguments)
        return self.receive()


@functools.cache
def say_once(line: str) -> None:
    print(line, flush=True)


@contextlib.contextmanager
def running(entries: Sequence[tuple[System, Workload]]) -> Iterator[list[Process]]:
    """Those of the systems that can run here, each filled with its workload's rows."""
    # Adopting a killed worker's servers lets `_kill` wait until their memory is free.
    set_child_subreaper = 36
    ctypes.CDLL(None).prctl(set_child_subreaper, 1, 0, 0, 0)
    with contextlib.ExitStack() as stack:
        ready = []
        for process in [Process(system, workload, stack) for system, workload in entries]:
            answer = process.receive()
            if "left_out" in answer:
                say_once(f"{process.system.name} is left out: {answer['left_out']}")
            else:
                vars(process).update(answer)
                if not process.unpaced:
                    say_once(f"warning: {process.system.name} is slowed by the system's BBR")
                ready.append(process)
        yield ready
