"""Starts the nodes and other child processes of an example, and leaves none behind."""

import contextlib
import ctypes
import functools
import multiprocessing
import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator

_PR_SET_PDEATHSIG = 1


def die_with_parent(parent: int | None = None) -> None:
    """Even after a `kill -9` of the example, nothing of it is left running.

    `parent` is its process id, which a child of `multiprocessing` need not give.
    """
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != (parent or getattr(multiprocessing.parent_process(), "pid", None)):
        os._exit(1)  # It died before the signal was asked for.


@contextlib.contextmanager
def running_module(
    what: str, *arguments: str, patience: float | None = 120
) -> Iterator[Callable[[], str]]:
    """Runs `python -m ARGUMENTS` for a block. Gives a function that waits for its "ready" line.

    It has `patience` seconds to start, and as many to stop before it is killed.
    """
    # The log goes to a file, because on the terminal it would break up the example's output.
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            [sys.executable, "-m", *arguments],
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            preexec_fn=functools.partial(die_with_parent, os.getpid()),
        ) as process,
    ):

        def ready_line() -> str:
            assert process.stdout is not None
            has_spoken = select.select([process.stdout], [], [], patience)[0]
            line: str = process.stdout.readline() if has_spoken else ""
            if not line.startswith("ready"):
                log.seek(0)
                sys.exit(f"{what} did not start.\n{line}{log.read()}".strip())
            return line

        try:
            yield ready_line
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(patience)
            process.kill()


@contextlib.contextmanager
def local_node(*arguments: str) -> Iterator[str]:
    """Runs `embank serve ARGUMENTS` on a free port, and gives its address."""
    command = "embank", "serve", *arguments, "--listen", "127.0.0.1:0"
    # A node with data may take long to load it, and to write its last checkpoint.
    with running_module("The node", *command, patience=None) as ready_line:
        yield ready_line().split()[-1]


def node_at(address: str | None) -> contextlib.AbstractContextManager[str]:
    return contextlib.nullcontext(address) if address else local_node()
