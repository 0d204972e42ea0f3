"""The `embank` command.

Except for import, export, bench and a copy with a URL, this process becomes the node's binary, so
signals reach it directly.
"""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from embank import _native


def _needs_fsspec(words: list[str]) -> bool:
    return any(map(_native.is_url, words)) and not {"-h", "--help"} & set(words)


def main() -> NoReturn:
    if sys.argv[1:2] in (["import"], ["export"]):
        from embank.formats._command import run

        sys.exit(run(sys.argv[1:]))
    if sys.argv[1:2] == ["bench"]:
        from embank import _bench

        sys.exit(_bench.run(sys.argv[2:]))
    if sys.argv[1:2] == ["copy"] and _needs_fsspec(sys.argv[2:]):
        from embank._copy import _command

        sys.exit(_command.run(sys.argv[2:]))
    # Python ignores SIGPIPE, which would outlive exec: `embank schema | head` should end quietly.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(Path(__file__).parent / "bin" / "embank", ["embank", *sys.argv[1:]])
