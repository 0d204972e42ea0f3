"""The tests' end of stock_client.py, and builders of the arguments that its calls take."""

import contextlib
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np

EXACT = {"dim": 2, "optimizer": {"kind": "sgd", "lr": 1.0}, "initializer": "zeros"}


def int64s(values):
    return np.array(values, "<i8").tobytes()


def float32s(values):
    return np.array(values, "<f4").tobytes()


def numbers(data):
    return np.frombuffer(data, "<f4").tolist()


def part(ids, values=(), table="t", **more):
    return {"table": table, "ids": int64s(ids), "values": float32s(values), **more}


class Connection:
    """Makes calls, and gives each reply as a dict."""

    def __init__(self, process):
        self._process = process

    def call(self, method, **arguments):
        return self._ask(method, arguments)

    def call_at_once(self, method, calls):
        """Sends them all before it reads a reply."""
        return self._ask(method, list(calls))

    def _ask(self, method, arguments):
        pickle.dump((method, arguments), self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def ok(self, method, **arguments):
        reply = self.call(method, **arguments)
        assert reply["status"]["error"] == "none", reply["status"]
        return reply

    def refused(self, method, error="invalidArgument", **arguments):
        """The call must fail and take no version. Gives the message."""
        before = self.version()
        status = self.call(method, **arguments)["status"]
        assert (status["error"], self.version()) == (error, before), status
        return status["message"]

    def kill(self):
        self._process.kill()
        self._process.wait()

    def version(self):
        return self.ok("describe")["status"]["version"]

    def pull(self, ids):
        return numbers(self.ok("pull", tables=[part(ids)])["tables"][0]["rows"])


@contextlib.contextmanager
def stock_connection(schema, address):
    """Starts a process of stock_client.py that is connected to the address."""
    script = Path(__file__).with_name("stock_client.py")
    command = [sys.executable, script, schema, *address.split(":")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield Connection(process)
