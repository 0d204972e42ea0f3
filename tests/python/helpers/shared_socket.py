"""A connection in shared memory that acts like a socket, so that a test can break its rules."""

import io
import mmap
import os
import select
import socket
import time
from pathlib import Path

RING_BYTES = 1 << 20
_HEADER = 4096
TO_NODE, TO_CLIENT = 0, _HEADER + RING_BYTES
WRITTEN, READ = 0, 256  # Where a ring's header has its two positions.


def shared_connections(pid="self"):
    """How many connections of that process use shared memory."""
    return Path(f"/proc/{pid}/maps").read_text().count("memfd:embank")


class SharedSocket(io.RawIOBase):
    """It polls the rings, and wakes the node whether or not that has asked for it."""

    def __init__(self, name, connection, timeout):
        """Raises ConnectionError if the node gives no memory."""
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(timeout)
        self.socket.bind(f"\0embank-{connection:016x}")
        self.socket.connect("\0" + name)
        descriptors = socket.recv_fds(self.socket, 1, 1)[1]
        if not descriptors:
            self.socket.close()
            raise ConnectionError("the node shares no memory")
        (self.descriptor,) = descriptors
        self.socket.setblocking(False)
        self.memory = mmap.mmap(self.descriptor, 0)
        self.positions = memoryview(self.memory).cast("Q")
        self._timeout = timeout

    def settimeout(self, seconds):
        self._timeout = seconds

    def fileno(self):
        return self.socket.fileno()

    def wake_node(self):
        try:
            self.socket.send(b"\0", socket.MSG_NOSIGNAL)
        except OSError:
            return

    def sendall(self, data):
        data = memoryview(data)
        while data:
            room = self._await(lambda: RING_BYTES - self._held(TO_NODE))
            if not room:
                raise BrokenPipeError
            start = self.positions[(TO_NODE + WRITTEN) // 8] % RING_BYTES
            count = min(len(data), room, RING_BYTES - start)
            self.memory[TO_NODE + _HEADER + start : TO_NODE + _HEADER + start + count] = data[
                :count
            ]
            self._advance(TO_NODE + WRITTEN, count)
            data = data[count:]

    def recv(self, most, flags=0):
        held = self._await(lambda: self._held(TO_CLIENT))
        start = self.positions[(TO_CLIENT + READ) // 8] % RING_BYTES
        first = TO_CLIENT + _HEADER + start
        data = self.memory[first : first + min(most, held, RING_BYTES - start)]
        if not flags & socket.MSG_PEEK:
            self._advance(TO_CLIENT + READ, len(data))
        return data

    def readable(self):
        return True

    def readinto(self, buffer):
        data = self.recv(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def makefile(self, mode):
        return io.BufferedReader(self)

    def close(self):
        if not self.closed and self.socket.fileno() >= 0:
            self.socket.close()
            self.positions.release()
            self.memory.close()
            os.close(self.descriptor)
        super().close()

    def _held(self, ring):
        return self.positions[(ring + WRITTEN) // 8] - self.positions[(ring + READ) // 8]

    def _advance(self, position, count):
        self.positions[position // 8] += count
        self.wake_node()

    def _await(self, amount):
        """Gives 0 if the node has closed the connection."""
        deadline = time.monotonic() + self._timeout
        while not amount() and not is_closed(self, seconds=0.001):
            if time.monotonic() > deadline:
                raise TimeoutError
        return amount()


def is_closed(connection, seconds=0):
    """Whether the other end has closed it, whatever is left to read."""
    ends = select.poll()
    ends.register(connection, select.POLLRDHUP)
    return bool(ends.poll(seconds * 1000))
