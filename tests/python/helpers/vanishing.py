"""Stands in for a host that loses its power or its network."""

import contextlib
import ctypes
import os
import socket
import struct


def go_silent(port):
    """Makes this process's connections to the port drop all they get, as a host that is gone."""
    drop_all = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))
    program, attach_filter = struct.pack("HP", 1, ctypes.addressof(drop_all)), 26
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError), socket.fromfd(number, socket.AF_INET, 1) as each:
            if each.getpeername()[1:] == (port,):
                each.setsockopt(socket.SOL_SOCKET, attach_filter, program)
