"""Runs `embank serve` for the length of a `with` block."""

import contextlib
import select
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from matrix_factorisation.errors import DemoError

START_SECONDS = 60
STOP_SECONDS = 10


@contextlib.contextmanager
def running_node() -> Iterator[str]:
    """Starts a node on a free port, and gives its address."""
    command = [sys.executable, "-m", "embank", "serve", "--listen", "127.0.0.1:0"]
    # The log goes to a file, because on the terminal it would break up the progress bar.
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, text=True
        ) as process,
    ):
        try:
            assert process.stdout is not None
            readable, _, _ = select.select([process.stdout], [], [], START_SECONDS)
            line = process.stdout.readline() if readable else ""
            if not line.startswith("ready on "):
                _stop(process)
                log.seek(0)
                raise DemoError(f"the node did not start.\n{line}{log.read()}".strip())
            yield line.split()[-1]
        finally:
            _stop(process)


def _stop(process: "subprocess.Popen[str]") -> None:
    process.terminate()
    try:
        process.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        pass
    finally:
        process.kill()  # also when a second Ctrl-C cuts the wait short
