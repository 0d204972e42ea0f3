"""Trains rows through stock pycapnp, with none of embank's client code.

python capnp_client.py [HOST:PORT]
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
from typing import Any

import capnp
import numpy as np

from local_node import node_at

TABLE, DIM = "capnp_example", 4


def load_schema() -> Any:
    with tempfile.NamedTemporaryFile(suffix=".capnp") as file:
        subprocess.run([sys.executable, "-m", "embank", "schema"], stdout=file, check=True)
        return capnp.load(file.name)


def checked(reply: Any) -> Any:
    """A refused call still returns, and says why in its status."""
    if reply.status.error != "none":
        raise RuntimeError(f"{reply.status.error}: {reply.status.message}")
    return reply


async def train(address: str) -> None:
    host, _, port = address.rpartition(":")
    socket = await capnp.AsyncIoStream.create_connection(host=host.strip("[]"), port=int(port))
    client = capnp.TwoPartyClient(socket)
    store = client.bootstrap().cast_as(load_schema().Store)

    spec = {"dim": DIM, "optimizer": {"kind": "sgd", "lr": 0.5}}
    checked(await store.createTable(table=TABLE, spec=json.dumps(spec)))

    # Ids and rows travel as little-endian bytes.
    part = {"table": TABLE, "ids": np.array([7, -1, 10**12], "<i8").tobytes()}
    for step in range(21):
        reply = checked(await store.pull(tables=[part]))
        errors = np.frombuffer(reply.tables[0].rows, "<f4").reshape(-1, DIM) - 1
        checked(await store.push(tables=[{**part, "values": errors.astype("<f4").tobytes()}]))
        if step % 5 == 0:
            print(f"step {step}: the rows are within {np.abs(errors).max():.6f} of all ones")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Trains three rows through stock pycapnp.")
    parser.add_argument("address", nargs="?", help="HOST:PORT of a node; by default it starts one")
    with node_at(parser.parse_args().address) as address:
        try:
            asyncio.run(capnp.run(train(address)))
        except (OSError, RuntimeError, ValueError, capnp.KjException) as error:
            sys.exit(f"{address}: {error}")
