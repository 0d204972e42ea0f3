"""python -m dlrm [FILE ...] [--trainers N] [--mode sync|async] [--dir DIR] [--compare]"""

import argparse
import signal
import sys
import tempfile
from pathlib import Path

from dlrm.synthetic import write_clicks


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m dlrm", description="Trains a DLRM on embank.")
    add = parser.add_argument
    add("files", nargs="*", type=Path, help="Criteo's TSV, plain or .gz (default: made-up clicks)")
    add("--trainers", type=positive, default=1, help="processes that share each batch (default: 1)")
    add("--mode", choices=["sync", "async"], default="sync", help="(default: sync)")
    add("--dir", type=Path, help="keep checkpoints here, and resume from the newest")
    add(
        "--every",
        type=positive,
        default=20,
        help="steps to a report and a checkpoint (default: 20)",
    )
    add("--epochs", type=positive, default=1, help="(default: 1)")
    add("--batch-size", type=positive, default=128, help="of all trainers together (default: 128)")
    add("--dim", type=positive, default=16, help="(default: 16)")
    add("--compare", action="store_true", help="also train in plain PyTorch, and print the gap")
    options = parser.parse_intermixed_args(arguments)
    if options.compare and options.mode == "async" and options.trainers > 1:
        parser.error("async trainers follow no fixed loss curve: --compare needs --mode sync")
    for path in options.files:
        if not path.is_file():  # A pipe will not do, since each trainer and epoch reads it anew.
            parser.error(f"{path} is not a file")
    return options


def main(arguments: list[str] | None = None) -> None:
    options = parse_options(arguments)
    from dlrm.launch import launch  # PyTorch takes seconds to load, and --help should not wait.

    with tempfile.TemporaryDirectory() as scratch:
        options.files = options.files or [write_clicks(Path(scratch) / "made-up.tsv")]
        launch(options, Path(scratch))


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
