"""The server processes of a contender. They end with the worker's process group."""

import contextlib
import socket
import subprocess
import sys
from typing import Any

running: list["subprocess.Popen[str]"] = []


def start(*command: object, **options: Any) -> "subprocess.Popen[str]":
    running.append(subprocess.Popen(list(map(str, command)), text=True, **options))
    return running[-1]


def start_python(module: str, *arguments: object, **options: Any) -> "subprocess.Popen[str]":
    """Calls the module's `serve` with the arguments, which must survive `repr`."""
    code = f"from workloads import Workload; from {module} import serve; serve(*{arguments!r})"
    return start(sys.executable, "-c", code, **options)


def reserved_address(stack: contextlib.ExitStack) -> str:
    """A server can listen on a port bound like this, and the kernel gives it to no other."""
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return f"127.0.0.1:{holder.getsockname()[1]}"
