"""Measures `embank copy` between two folders, beside `cp` with a sync."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import embank
from embank._bench.workloads import STEP
from standalone import filled_store, new_parser, report, step_of_size

GOAL = 0.7
ROW_BYTES = 2 * STEP.dim * 4  # A row and its Adagrad slot.


def seconds_to_copy(commands: list[list[str | Path]], dest: Path) -> float:
    os.sync()  # What the last round has deleted must not count against this one.
    start = time.perf_counter()
    for command in commands:
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    taken = time.perf_counter() - start
    shutil.rmtree(dest)
    return taken


def main() -> None:
    options = new_parser(__doc__, rounds=5).parse_args()
    work = step_of_size(options.gigabytes, ROW_BYTES)
    print(f"embank {embank.__version__}; {options.gigabytes:g} GB of rows and slots")
    with (
        filled_store(work, options.dir, "checkpoint", keep=1) as store,
        tempfile.TemporaryDirectory(dir=options.dir) as folder,
    ):
        source, dest = store.checkpoint(full=True).path, Path(folder, "copy")
        contenders: dict[str, list[list[str | Path]]] = {
            # A clone that shares the source's blocks would be no copy.
            "cp -r and sync": [["cp", "-r", "--reflink=never", source, dest], ["sync", "-f", dest]],
            "embank copy": [[sys.executable, "-m", "embank", "copy", source, dest]],
        }
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(options.rounds):
            for name, commands in contenders.items():
                times[name].append(seconds_to_copy(commands, dest))
    print("\nA copy of a full checkpoint, with the start of the command")
    for name, taken in times.items():
        report(f"{name} ({min(taken):.3g} to {max(taken):.3g} s)", median(taken), "s")
    plain, ours = map(median, times.values())
    verdict = "met" if plain / ours >= GOAL else "missed"
    report("embank's speed against cp", plain / ours, "", f"goal: {GOAL}, {verdict}")


if __name__ == "__main__":
    main()
