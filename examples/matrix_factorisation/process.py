"""Runs a child process for the length of a `with` block."""

import contextlib
import select
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator

from matrix_factorisation.errors import DemoError

START_SECONDS = 120
STOP_SECONDS = 10


@contextlib.contextmanager
def running_module(what: str, *arguments: str) -> Iterator[Callable[[], str]]:
    """Starts `python -m ARGUMENTS`. Gives a function that waits for its "ready" line."""
    # The log goes to a file, because on the terminal it would break up the progress bar.
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            [sys.executable, "-m", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as process,
    ):

        def ready_line() -> str:
            assert process.stdout is not None
            readable, _, _ = select.select([process.stdout], [], [], START_SECONDS)
            line: str = process.stdout.readline() if readable else ""
            if not line.startswith("ready"):
                _stop(process)
                log.seek(0)
                raise DemoError(f"{what} did not start.\n{line}{log.read()}".strip())
            return line

        try:
            yield ready_line
        finally:
            _stop(process)


def _stop(process: "subprocess.Popen[str]") -> None:
    process.terminate()
    try:
        process.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        pass
    finally:
        process.kill()  # This also runs if a second Ctrl-C cuts the wait short.
