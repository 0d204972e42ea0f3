"""embank with its defaults: embedded, or a client of a node."""

import contextlib
import os
import secrets
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

import embank
from contenders import Contender
from embank._bench.workloads import ADAGRAD_EPS, ADAM_EPS, LR, Floats, Ids, Trainer, Workload
from peers import servers


def table_names(workload: Workload) -> list[str]:
    return [f"{workload.kind}{number}" for number in range(workload.tables)]


def fill(store: embank.Store, workload: Workload) -> None:
    adam = embank.Adam(lr=LR, eps=ADAM_EPS)
    optimizer = adam if workload.optimizer == "adam" else embank.Adagrad(lr=LR, eps=ADAGRAD_EPS)
    for name in table_names(workload):
        store.create_table(name, workload.dim, optimizer=optimizer, combiner="sum", device="cpu")
    workload.fill(store, table_names(workload))


class EmbankStep(Trainer, Contender):
    def __init__(self, store: embank.Store, workload: Workload) -> None:
        super().__init__(store, table_names(workload), workload)

    def as_array(self, rows: embank.Pulled) -> Floats:
        return np.stack(list(rows.values()))


class EmbankLookup(Contender):
    def __init__(self, store: embank.Store, workload: Workload) -> None:
        self._table = store.table(table_names(workload)[0])

    def pull(self, batch: Ids) -> Any:
        return self._table.pull(batch)

    run = pull


def _secure_node() -> dict[str, Any]:
    """Writes node.toml, with a token and TLS. Gives the client's options."""
    making = (
        "openssl req -x509 -newkey rsa:2048 -nodes -out node.pem -keyout node.key"
        " -subj /CN=node -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(making.split(), check=True)
    Path("token").write_text(token := secrets.token_hex())
    Path("node.toml").write_text(
        '[cluster]\ntoken_file = "token"\n[tls]\ncert_file = "node.pem"\nkey_file = "node.key"'
    )
    return {"token": token, "ca_file": "node.pem"}


def _start_node(*flags: str) -> str:
    command = sys.executable, "-m", "embank", "serve", *flags
    node = servers.start(*command, stdout=subprocess.PIPE)
    assert node.stdout is not None
    return node.stdout.readline().split()[-1]


def _start_cluster(size: int, log: bool) -> str:
    """Gives a node's address. The cluster takes no checkpoint, which would fall into a round."""
    lines = ["[storage]", 'max_log_bytes = "1000GiB"', "[checkpoint]", 'every = "never"'] * log
    with contextlib.ExitStack() as stack:
        for number in range(size):
            lines += ["[[node]]", f'name = "n{number}"', *[f'data_dir = "n{number}"'] * log]
            for key in ("listen", "peer") if size > 1 else ("listen",):
                lines.append(f'{key} = "{servers.reserved_address(stack)}"')
        Path("cluster.toml").write_text("\n".join(lines))
        return [_start_node("cluster.toml", "--node", f"n{number}") for number in range(size)][-1]


def start(
    workload: Workload, over: str | None = None, nodes: int = 0, address: str | None = None
) -> Contender:
    """It is embedded, or starts a node `over` "tcp" or "tls", or a cluster of so many `nodes`.

    With an `address`, it joins a node that is filled already.
    """
    if address:
        store = embank.connect(address)
    else:
        if nodes:
            store = embank.connect(_start_cluster(nodes, workload.log))
        elif over:
            options = _secure_node() if over == "tls" else {}
            flags = ["node.toml"] * bool(options) + ["--data", "data"] * workload.log
            address = _start_node("--listen", "127.0.0.1:0", *flags)
            store = embank.connect(address, **options)
        else:
            store = embank.open("data" if workload.log else None)
        fill(store, workload)
        if workload.log:
            os.sync()  # Otherwise the kernel would write the initial rows during the rounds.
    contender = (EmbankStep if workload.kind == "step" else EmbankLookup)(store, workload)
    contender.version, contender.address = f"embank {embank.__version__}", address
    return contender
