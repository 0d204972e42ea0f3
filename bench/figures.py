"""Reads a process's memory, and prints a figure beside its goal."""

from pathlib import Path


def memory_bytes(field: str, process: int | str = "self") -> int:
    """`field` is VmRSS for a process's resident memory, or VmHWM for the peak of that."""
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def report(what: str, figure: str, ratio: float | None = None, goal: str = "") -> None:
    verdict = f"{'' if ratio is None else format(ratio, '.3g'):>9}  {goal}".rstrip()
    print(f"  {what:<52}{figure:>12}{verdict}", flush=True)
