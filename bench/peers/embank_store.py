"""embank with its defaults: embedded, or a client of a node."""

import os
import secrets
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

import embank
from contenders import Contender
from embank._bench.workloads import ADAGRAD_EPS, ADAM_EPS, LR, Floats, Ids, Workload
from peers import servers


def table_names(workload: Workload) -> list[str]:
    return [f"{workload.kind}{number}" for number in range(workload.tables)]


def fill(store: embank.Store, workload: Workload) -> None:
    adam = embank.Adam(lr=LR, eps=ADAM_EPS)
    optimizer = adam if workload.optimizer == "adam" else embank.Adagrad(lr=LR, eps=ADAGRAD_EPS)
    tables = [
        store.create_table(name, workload.dim, optimizer=optimizer, combiner="sum", device="cpu")
        for name in table_names(workload)
    ]
    for table, first, rows in workload.initial_rows():
        tables[table].assign(np.arange(first, first + len(rows)), rows)


class EmbankStep(Contender):
    def __init__(self, store: embank.Store, workload: Workload) -> None:
        self._store, self._names = store, table_names(workload)
        self._grads, self._bag = list(workload.gradients()), workload.bag

    def _features(self, batch: Ids) -> list[Any]:
        if self._bag == 1:
            return list(batch)
        offsets = np.arange(0, batch.shape[1] + 1, self._bag)
        return [embank.Bags(ids, offsets) for ids in batch]

    def pull(self, batch: Ids) -> embank.Pulled:
        return self._store.pull(dict(zip(self._names, self._features(batch), strict=True)))

    def run(self, batch: Ids) -> embank.Pulled:
        features = self._features(batch)
        rows = self._store.pull(dict(zip(self._names, features, strict=True)))
        pairs = zip(features, self._grads, strict=True)
        self._store.push(dict(zip(self._names, pairs, strict=True)))
        return rows

    def as_array(self, rows: embank.Pulled) -> Floats:
        return np.stack(list(rows.values()))


class EmbankLookup(Contender):
    def __init__(self, store: embank.Store, workload: Workload) -> None:
        self._table = store.table(table_names(workload)[0])

    def pull(self, batch: Ids) -> Any:
        return self._table.pull(batch)

    run = pull


def _guard_node() -> dict[str, Any]:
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
    command = sys.executable, "-m", "embank", "serve", "--listen", "127.0.0.1:0", *flags
    node = servers.start(*command, stdout=subprocess.PIPE)
    assert node.stdout is not None
    return node.stdout.readline().split()[-1]


def start(workload: Workload, over: str | None = None, address: str | None = None) -> Contender:
    """With an `address`, it joins a node that is filled already."""
    if address:
        store = embank.connect(address)
    else:
        if over:
            options = _guard_node() if over == "tls" else {}
            flags = ["node.toml"] * bool(options) + ["--data", "data"] * workload.log
            store = embank.connect(address := _start_node(*flags), **options)
        else:
            store = embank.open("data" if workload.log else None)
        fill(store, workload)
        if workload.log:
            os.sync()  # Or the kernel would write the initial rows during the rounds.
    contender = (EmbankStep if workload.kind == "step" else EmbankLookup)(store, workload)
    contender.version, contender.address = f"embank {embank.__version__}", address
    return contender
