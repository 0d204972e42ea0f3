"""Speaks the RPC protocol message by message, so that a test can break its rules."""

import contextlib
import functools
import socket
import struct
import tempfile
from pathlib import Path

import numpy as np
import pytest

from data_directory import PATIENCE
from proxy import endpoint
from shared_socket import SharedSocket
from shared_socket import is_closed as is_closed
from support import run_embank


@functools.cache
def schemas():
    """The RPC protocol's Message, and embank's Store."""
    capnp = pytest.importorskip("capnp")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "embank.capnp")).write_text(run_embank("schema").stdout)
        rpc = capnp.load("/usr/include/capnp/rpc.capnp", imports=["/usr/include"])
        return rpc.Message, capnp.load(str(path)).Store.schema


def methods():
    """The names of the Store's methods, in the order of their numbers."""
    return [method.name for method in schemas()[1].node.interface.methods]


def part(ids, values=(), table="t"):
    ids, values = np.array(ids, "<i8"), np.array(values, "<f4")
    return {"table": table, "ids": ids.tobytes(), "values": values.tobytes()}


def header(size):
    """Claims that a message of that many bytes follows."""
    return struct.pack("<II", 0, size // 8)


def message(**content):
    return schemas()[0].new_message(**content).to_bytes()


def call_message(question, method, on_answer=0, **arguments):
    message_type, store = schemas()
    built = message_type.new_message()
    call = built.init("call")
    call.questionId, call.interfaceId = question, store.node.id
    call.methodId = methods().index(method)
    call.target.init("promisedAnswer").questionId = on_answer
    call.params.content.as_struct(store.methods[method].param_type).from_dict(arguments)
    return built.to_bytes()


class AbortedError(Exception):
    pass


class RawClient:
    def __init__(self, address, tls=None, link="tcp"):
        self.socket = open_link(address, link)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_hostname=endpoint(address)[0])
        self._file = self.socket.makefile("rb")
        self._asked = {0: None}
        self.socket.sendall(message(bootstrap={"questionId": 0}))

    def send(self, method, **arguments):
        question = len(self._asked)
        self._asked[question] = method
        self.socket.sendall(call_message(question, method, **arguments))
        return question

    def receive(self):
        """The next reply, as a dict."""
        while True:
            with schemas()[0].from_bytes(self._read_message(), 1 << 40) as reply:
                if reply.which() == "abort":
                    raise AbortedError(reply.abort.reason)
                answer = getattr(reply, "return")
                if method := self._asked.get(answer.answerId):
                    results = schemas()[1].methods[method].result_type
                    return answer.results.content.as_struct(results).to_dict(verbose=True)

    def call(self, method, **arguments):
        self.send(method, **arguments)
        return self.receive()

    def error(self, method, **arguments):
        return self.call(method, **arguments)["status"]["error"]

    def abort_reason(self):
        with pytest.raises(AbortedError) as caught:  # noqa: PT012
            while True:
                self.receive()
        return str(caught.value)

    def close(self):
        self._file.close()
        self.socket.close()

    def _read(self, size):
        if len(data := self._file.read(size)) < size:
            raise ConnectionError("the node closed the connection")
        return data

    def _read_message(self):
        start = self._read(4)
        segments = struct.unpack("<I", start)[0] + 1
        table = self._read((segments | 1) * 4)
        return start + table + self._read(8 * sum(struct.unpack_from(f"<{segments}I", table)))


def open_link(address, link="tcp"):
    """A socket, or with "shared" one in shared memory for as long as the node has room for that."""
    if link == "shared":
        with contextlib.closing(RawClient(address)) as first, contextlib.suppress(ConnectionError):
            host, port = first.socket.getsockname()
            reply = first.call("greet", **{"from": f"{host}:{port}"})
            if reply["localSocket"]:
                return SharedSocket(reply["localSocket"], reply["connection"], PATIENCE)
    return socket.create_connection(endpoint(address), timeout=PATIENCE)
