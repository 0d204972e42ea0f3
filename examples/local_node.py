"""Starts a node for an example that was given no address."""

import contextlib
import ctypes
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator

EMBANK = [sys.executable, "-m", "embank"]
_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """Even after a `kill -9` of the example, nothing of it is left running."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


@contextlib.contextmanager
def local_node(*arguments: str) -> Iterator[str]:
    """Runs `embank serve ARGUMENTS` on a free port, and gives its address."""
    command = [*EMBANK, "serve", *arguments, "--listen", "127.0.0.1:0"]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, text=True, preexec_fn=die_with_parent
        ) as node,
    ):
        try:
            assert node.stdout is not None
            ready = node.stdout.readline()
            if not ready.startswith("ready on "):
                log.seek(0)
                sys.exit(f"The node did not start.\n{log.read().strip()}")
            yield ready.split()[-1]
        finally:
            node.terminate()


def node_at(address: str | None) -> contextlib.AbstractContextManager[str]:
    return contextlib.nullcontext(address) if address else local_node()
