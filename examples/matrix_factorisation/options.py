"""The command line. It needs only the standard library, so scripts/demo runs it before a build."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from pathlib import Path

MAX_PROCESSES = 16  # Of nodes, and of trainers. They all run on this machine.


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/demo",
        description="Start embank, train matrix factorisation on it, and print the "
        "held-out RMSE and some nearest items.",
    )
    add, processes = parser.add_argument, _whole(1, MAX_PROCESSES)
    data = "a text file of user, item, rating (default: 100,004 MovieLens ratings)"
    add("--data", type=_readable_file, metavar="FILE", help=data)
    add("--compare", action="store_true", help="also train the same model on torch.nn.Embedding")
    add("--epochs", type=_whole(1), default=10, metavar="N", help="default: 10")
    add("--seed", type=_whole(0, 2**32 - 1), default=0, metavar="N", help="default: 0")
    add("--nodes", type=processes, default=1, metavar="N", help="a cluster of N; default: 1")
    trainers = "processes that share each batch, in sync mode; default: 1"
    add("--trainers", type=processes, default=1, metavar="N", help=trainers)
    hints = parser.add_argument_group("for a --data file that does not explain itself")
    hints.add_argument(
        "--columns",
        type=_columns,
        metavar="USER,ITEM,RATING[,TITLE]",
        help="names from the header, or numbers from 1",
    )
    hints.add_argument("--decimal", choices=["point", "comma"], help="the ratings' decimal mark")
    hints.add_argument(
        "--encoding",
        type=_encoding,
        metavar="NAME",
        help="such as cp1252 or utf-16; default: UTF-8",
    )
    options = parser.parse_args(arguments)
    if options.data is None and (options.columns or options.decimal or options.encoding):
        parser.error("--columns, --decimal and --encoding need --data")
    return options


def _readable_file(text: str) -> Path:
    path = os.path.expanduser(text)  # The shell leaves the tilde of --data=~/x alone.
    if os.path.isdir(path):
        raise argparse.ArgumentTypeError(f"{text} is a folder: name the ratings file in it")
    if not os.path.exists(path):
        raise argparse.ArgumentTypeError(f"there is no file {os.path.abspath(path)}")
    if not os.access(path, os.R_OK):
        raise argparse.ArgumentTypeError(f"no permission to read {text}")
    return Path(path)


def _whole(low: int, high: int | None = None) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < low or (high is not None and int(text) > high):
            bounds = f"above {low - 1}" if high is None else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number {bounds}")
        return int(text)

    return parse


def _columns(text: str) -> list[str]:
    columns = [column.strip() for column in text.split(",")]
    if len(columns) not in (3, 4) or not all(columns):
        raise argparse.ArgumentTypeError(f"{text!r} is not three or four columns, such as 2,1,3")
    return columns


def _encoding(text: str) -> str:
    try:
        "a".encode(text)
    except (LookupError, UnicodeError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a text encoding") from None
    return text


if __name__ == "__main__":
    parse_options()
