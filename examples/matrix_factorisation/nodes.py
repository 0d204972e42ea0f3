"""Runs `embank serve`, alone or as a cluster, for the length of a `with` block."""

import contextlib
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from local_node import running_module


@contextlib.contextmanager
def running_nodes(nodes: int = 1, trainers: int = 1) -> Iterator[list[str]]:
    """Starts nodes on free ports, and gives their addresses."""
    with contextlib.ExitStack() as stack:
        config = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "demo.toml"
        config.write_text(_configuration(nodes, trainers, stack))
        addresses = []
        for number in range(1, nodes + 1):
            command = "embank", "serve", str(config), "--node", str(number)
            ready_line = stack.enter_context(running_module(f"demo: node {number}", *command))
            addresses.append(ready_line().split()[-1])
        yield addresses


def _configuration(nodes: int, trainers: int, stack: contextlib.ExitStack) -> str:
    lines = []
    for number in range(1, nodes + 1):
        lines += ["[[node]]", f'name = "{number}"']
        for key in ("listen", "peer") if nodes > 1 else ("listen",):
            lines.append(f'{key} = "{_reserved_address(stack)}"')
    if trainers > 1:
        lines += ["[training]", 'mode = "sync"', f"grads_to_wait = {trainers}"]
    return "\n".join(lines)


def _reserved_address(stack: contextlib.ExitStack) -> str:
    """A node can listen on a port that is bound like this, and the kernel gives it to no other."""
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return f"127.0.0.1:{holder.getsockname()[1]}"
