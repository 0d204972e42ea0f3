"""Redis with a value for each row. For a step it also holds the row's accumulator.

The client sends each distinct id once, and runs the optimizer. It pipelines its commands on a bare
connection with hiredis, which is faster than the `Redis` class.
"""

import contextlib
import importlib.metadata
import os
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import redis
import torch

from contenders import Contender, Setting
from embank._bench.workloads import Floats, Ids, Workload
from peers import servers
from peers.tensors import Distinct, adagrad_change


def _keys(ids: Ids) -> list[bytes]:
    keys: list[bytes] = ids.view("V8").tolist()
    return keys


def _connect(same_host: bool) -> Any:
    options = {"socket_timeout": None, "socket_read_size": 1 << 20}
    with contextlib.ExitStack() as stack:
        if same_host:
            flags = ["--port", "0", "--unixsocket", "redis.socket"]
            connection = redis.UnixDomainSocketConnection(path="redis.socket", **options)
        else:
            host, port = servers.reserved_address(stack).split(":")
            flags = ["--bind", host, "--port", port]
            connection = redis.Connection(host=host, port=int(port), **options)
        flags += ["--save", "", "--disable-thp", "no"]
        server = servers.start(
            "redis-server", *flags, env=os.environ | {"MALLOC_CONF": "thp:always"}
        )
        while server.poll() is None:
            with contextlib.suppress(redis.ConnectionError):
                connection.connect()
                return connection
            time.sleep(0.02)
    raise ConnectionError("redis-server did not start")


class RedisLookup(Contender):
    settings = tuple({"keys_per_command": count} for count in (256, 1024, 4096))

    def __init__(self, workload: Workload, same_host: bool) -> None:
        torch.set_num_threads(1)  # A second would take the core that the server needs.
        # Without hiredis this raises, so Redis is never measured with a slow client.
        clients = [f"{name} {importlib.metadata.version(name)}" for name in ("redis", "hiredis")]
        self._server, self._per_command = _connect(same_host), 1024
        for table, first, rows in workload.initial_rows():
            values = np.hstack([rows, np.zeros_like(rows)]) if workload.kind == "step" else rows
            self._set(_keys(np.arange(len(rows)) + table * workload.rows + first), values)
        self._server.send_command("INFO", "server")
        release = self._server.read_response().split(b"redis_version:")[1].split()[0].decode()
        self.version = f"Redis {release} with {' and '.join(clients)}"

    def use(self, setting: Setting) -> None:
        self._per_command = setting["keys_per_command"]

    def _pipeline(self, command: str, words: list[bytes], step: int) -> Iterator[Any]:
        starts = range(0, len(words), step)
        for first in starts:
            self._server.send_command(command, *words[first : first + step], check_health=False)
        return (self._server.read_response() for _ in starts)

    def _get(self, keys: list[bytes]) -> Floats:
        values: list[bytes] = []
        for part in self._pipeline("MGET", keys, self._per_command):
            values += part
        return np.frombuffer(bytearray().join(values), np.float32).reshape(len(keys), -1)

    def _set(self, keys: list[bytes], values: Floats) -> None:
        words = keys * 2
        words[::2], words[1::2] = keys, values.view(f"V{values[0].nbytes}").ravel().tolist()
        list(self._pipeline("MSET", words, 2 * self._per_command))

    def pull(self, batch: Ids) -> Any:
        return self._get(_keys(batch))


class RedisStep(RedisLookup):
    def __init__(self, workload: Workload, same_host: bool) -> None:
        super().__init__(workload, same_host)
        self._starts, self._dim = workload.table_starts(), workload.dim
        self._grads = torch.tensor(workload.gradients()).flatten(0, 1)

    def _fetch(self, batch: Ids) -> tuple[Distinct, list[bytes], torch.Tensor]:
        distinct = Distinct(batch + self._starts)
        keys = _keys(distinct.ids.numpy())
        return distinct, keys, torch.from_numpy(self._get(keys))

    def pull(self, batch: Ids) -> torch.Tensor:
        distinct, _, values = self._fetch(batch)
        return distinct.repeated(values[:, : self._dim])

    def run(self, batch: Ids) -> torch.Tensor:
        distinct, keys, values = self._fetch(batch)
        stored, sums = values.chunk(2, dim=1)
        rows = distinct.repeated(stored)
        stored += adagrad_change(sums, distinct.summed(self._grads))
        self._set(keys, values.numpy())
        return rows


def start(workload: Workload, same_host: bool = False) -> Contender:
    return (RedisStep if workload.kind == "step" else RedisLookup)(workload, same_host)
