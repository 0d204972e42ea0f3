"""A limit: the bytes of the distinct ids and their rows over TCP, and no other work."""

import mmap
import socket
import struct
from typing import Any

import numpy as np

from contenders import Contender
from embank._bench.workloads import Ids, Workload, count_distinct
from peers import servers

HEADER = struct.Struct("<II")  # The bytes of this request, and of its answer.
ID_BYTES = 8


def _buffer(size: int) -> memoryview:
    """Aligned, on huge pages, and touched."""
    memory = mmap.mmap(-1, size + (4 << 20), mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        memory.madvise(mmap.MADV_HUGEPAGE)
    np.frombuffer(memory, np.uint8).fill(1)
    return memoryview(memory)


def serve(descriptor: int, size: int) -> None:
    client, _ = socket.socket(fileno=descriptor).accept()
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    incoming, outgoing = _buffer(size), _buffer(size)
    while received := client.recv_into(incoming):
        request, answer = HEADER.unpack_from(incoming)
        if received < request:
            client.recv_into(incoming[received:request], 0, socket.MSG_WAITALL)
        client.sendall(outgoing[:answer])


class RawTcp(Contender):
    def __init__(self, workload: Workload) -> None:
        self._row_bytes, self._pushes = 4 * workload.dim, workload.kind == "step"
        size = workload.tables * workload.ids * (ID_BYTES + self._row_bytes)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            servers.start_python(__name__, listener.fileno(), size, pass_fds=[listener.fileno()])
            self._server = socket.create_connection(listener.getsockname())
        self._server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._incoming, self._outgoing = _buffer(size), _buffer(size)

    def prepare(self, batch: Ids) -> int:
        return count_distinct(batch)

    def _exchange(self, request: int, answer: int) -> None:
        HEADER.pack_into(self._outgoing, 0, request, answer)
        self._server.sendall(self._outgoing[:request])
        if self._server.recv_into(self._incoming, answer, socket.MSG_WAITALL) != answer:
            raise ConnectionError("the answer was cut short")

    def pull(self, batch: Any) -> None:
        self._exchange(batch * ID_BYTES, batch * self._row_bytes)

    def run(self, batch: Any) -> None:
        self._exchange(batch * ID_BYTES, batch * self._row_bytes)
        if self._pushes:
            self._exchange(batch * (ID_BYTES + self._row_bytes), 8)

    def as_array(self, rows: None) -> None:
        return None


def start(workload: Workload) -> Contender:
    return RawTcp(workload)
