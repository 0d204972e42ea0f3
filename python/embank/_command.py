"""The `embank` command.

Except for import, export and bench, this process becomes the node's binary, so signals reach it
directly.
"""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def main() -> NoReturn:
    if sys.argv[1:2] in (["import"], ["export"]):
        from embank.formats._command import run

        sys.exit(run(sys.argv[1:]))
    if sys.argv[1:2] == ["bench"]:
        from embank import _bench

        sys.exit(_bench.run(sys.argv[2:]))
    # Python ignores SIGPIPE, which would outlive exec: `embank schema | head` should end quietly.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(Path(__file__).parent / "bin" / "embank", ["embank", *sys.argv[1:]])
