"""Small things that several of the benchmarks need."""

import argparse
import contextlib
import subprocess
import sys
from pathlib import Path


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def memory_bytes(field: str, process: int | str = "self") -> int:
    """`field` is VmRSS for a process's resident memory, or VmHWM for the peak of that."""
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def report(what: str, figure: str, ratio: float | None = None, goal: str = "") -> None:
    verdict = f"{'' if ratio is None else format(ratio, '.3g'):>9}  {goal}".rstrip()
    print(f"  {what:<52}{figure:>12}{verdict}", flush=True)


def start_node(stack: contextlib.ExitStack, *arguments: str) -> tuple[str, int]:
    """Runs `embank serve ARGUMENTS` until `stack` closes. Gives its address and process id."""
    command = [sys.executable, "-m", "embank", "serve", *arguments]
    node = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    stack.callback(node.kill)
    assert node.stdout is not None
    if not (ready := node.stdout.readline()):
        sys.exit(f"embank serve {' '.join(arguments)} did not start")
    return ready.split()[-1], node.pid
