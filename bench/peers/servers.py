"""The server processes of a contender. They end with the worker's process group."""

import contextlib
import ctypes
import fcntl
import functools
import socket
import struct
import subprocess
import sys
from pathlib import Path
from typing import Any

running: list["subprocess.Popen[str]"] = []


@functools.cache
def enter_own_network() -> bool:
    """Enters a network namespace with only loopback, to turn off TCP pacing as embank does."""
    new_network, new_user, set_flags, up = 0x40000000, 0x10000000, 0x8914, 1
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.unshare(new_network) and libc.unshare(new_user | new_network):
        return False
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, set_flags, struct.pack("16sH22x", b"lo", up))
    with contextlib.suppress(OSError):
        Path("/proc/sys/net/ipv4/tcp_congestion_control").write_text("reno")
    return True


def congestion_control() -> str:
    with socket.socket() as any_socket:
        name = any_socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16)
    return name.rstrip(b"\0").decode()


def start(*command: object, **options: Any) -> "subprocess.Popen[str]":
    running.append(subprocess.Popen(list(map(str, command)), text=True, **options))
    return running[-1]


def start_python(module: str, *arguments: object, **options: Any) -> "subprocess.Popen[str]":
    """Calls the module's `serve` with the arguments, which must survive `repr`."""
    imports = f"from embank._bench.workloads import Workload; from {module} import serve"
    return start(sys.executable, "-c", f"{imports}; serve(*{arguments!r})", **options)


def reserved_address(stack: contextlib.ExitStack) -> str:
    """A server can listen on a port bound like this, and the kernel gives it to no other."""
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return f"127.0.0.1:{holder.getsockname()[1]}"
