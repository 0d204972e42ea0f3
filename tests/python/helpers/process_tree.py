"""For tests of what a command leaves running."""

import contextlib
from pathlib import Path


def _state_and_parent(pid):
    with contextlib.suppress(OSError):
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
        return state, int(parent)
    return None, None


def is_running(pid):
    return _state_and_parent(pid)[0] not in (None, "Z")


def children_of(pid):
    everyone = [int(path.name) for path in Path("/proc").glob("[0-9]*")]
    return [one for one in everyone if _state_and_parent(one)[1] == pid]
