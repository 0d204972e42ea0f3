"""`embank import` and `embank export`."""

import argparse
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from embank._terminal import complain, unwind_on_signals
from embank.errors import Error
from embank.formats._calls import FORMATS, export_checkpoint, import_checkpoint

_PATTERNS = "Options that take a NAME can be repeated. Those that select take patterns like 'emb*'."


def run(arguments: Sequence[str]) -> int:
    """Gives the exit status."""
    command, *rest = arguments
    parser = _import_parser() if command == "import" else _export_parser()
    options = vars(parser.parse_intermixed_args(rest))
    options.update({name: dict(options[name]) for name in ("rename", "rows") if name in options})
    unwind_on_signals()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The report has embank's own.
            report = (import_checkpoint if command == "import" else export_checkpoint)(**options)
    except (Error, MemoryError) as error:
        complain(str(error) or "out of memory")
        return 1
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    for warning in report.warnings:
        complain(f"warning: {warning}")
    encoding = sys.stdout.encoding
    print(str(report).encode(encoding, "backslashreplace").decode(encoding))
    return 0


def _parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"embank {command}", description=description, epilog=_PATTERNS)
    parser.add_argument("format", choices=FORMATS, metavar="FORMAT", help=", ".join(FORMATS))
    parser.add_argument(
        "--progress",
        action=argparse.BooleanOptionalAction,
        help="show a progress bar (default: on a terminal)",
    )
    _repeated(parser, "--rename", "OLD=NEW", "give a table another name", type=_pair)
    return parser


def _import_parser() -> argparse.ArgumentParser:
    parser = _parser("import", "Make a checkpoint of another format's tables and tensors.")
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a file, a folder or a prefix")
    add("checkpoint_dir", metavar="CHECKPOINT_DIR", help="a folder without checkpoints")
    _repeated(parser, "--table", "NAME", "make this matrix a table", dest="tables")
    _repeated(parser, "--dense", "NAME", "do not make this matrix a table, unless --table does")
    _repeated(parser, "--skip", "NAME", "leave this tensor, table or column out")
    add("--no-slots", dest="slots", action="store_false", help="leave the tables' slots out")
    add("--dtype", help="store rows as float32, float16 or bfloat16 (default: as they come)")
    add("--steps", type=int, metavar="N", help="the tables' step count, which is Adam's t")
    add("--version", type=int, metavar="N", help="the checkpoint's; for elasticdl, which to read")
    add("--ids", metavar="NAME", help="the tensor, .npy file or Parquet column with the ids")
    _repeated(parser, "--column", "NAME", "parquet: a column of the rows", dest="columns")
    add("--fused", metavar="TABLE", help="dlrm: make this one table of all features")
    return parser


def _export_parser() -> argparse.ArgumentParser:
    parser = _parser("export", "Write a checkpoint's tables and tensors in another format.")
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="a checkpoint, or a folder of them: the newest")
    add("dest", metavar="DEST", help="a new file, folder or prefix")
    _repeated(parser, "--only", "NAME", "export only this table or tensor")
    add("--slots", action=argparse.BooleanOptionalAction, help="write the tables' slots")
    add("--layout", choices=("matrix", "keyed"), help="row i has id i, or the ids are written too")
    _repeated(
        parser, "--rows", "TABLE=N", "a matrix of ids 0 to N - 1, and no others", type=_height
    )
    add("--shards", type=int, metavar="N", help="tensorflow, elasticdl: the number of shards")
    add("--chunk-rows", type=int, metavar="N", help="dlrm: rows in a file (default: 1048576)")
    add("--fused", metavar="TABLE", help="dlrm: the table that --sizes cuts into features")
    add(
        "--sizes", type=_sizes, default=(), metavar="N,N,...", help="dlrm: the rows of each feature"
    )
    return parser


def _repeated(
    parser: argparse.ArgumentParser, flag: str, value: str, help: str, **more: Any
) -> None:
    parser.add_argument(flag, action="append", default=[], metavar=value, help=help, **more)


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} has no =")
    return name, value


def _height(text: str) -> tuple[str, int]:
    name, count = _pair(text)
    return name, _whole(count)


def _sizes(text: str) -> list[int]:
    return [_whole(size) for size in text.split(",")]


def _whole(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number") from None
