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


def fill(store: embank.Store, workload: Workload) -> None:
    adam = embank.Adam(lr=LR, eps=ADAM_EPS)
    optimizer = adam if workload.optimizer == "adam" else embank.Adagrad(lr=LR, eps=ADAGRAD_EPS)
    for name in workload.table_names():
        store.create_table(name, workload.dim, optimizer=optimizer, combiner="sum", device="cpu")
    workload.fill(store, workload.table_names())


class EmbankStep(Trainer, Contender):
    def __init__(self, store: embank.Store, workload: Workload) -> None:
        super().__init__(store, workload.table_names(), workload)

    def as_array(self, rows: embank.Pulled) -> Floats:
        return np.stack(list(rows.values()))


class EmbankLookup(Contender):
    def __init__(self, store: embank.Store, workload: Workload) -> None:
        self._table = store.table(workload.table_names()[0])

    def pull(self, batch: Ids) -> Any:
        return self._table.pull(batch)

    run = pull


def _secure_node() -> tuple[str, dict[str, Any]]:
    """The settings of a node with a token and TLS, and the options of its client."""
    making = (
        "openssl req -x509 -newkey rsa:2048 -nodes -out node.pem -keyout node.key"
        " -subj /CN=node -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(making.split(), check=True)
    Path("token").write_text(token := secrets.token_hex())
    settings = '[tls]\ncert_file = "node.pem"\nkey_file = "node.key"\n'
    return settings + '[cluster]\ntoken_file = "token"\n', {"token": token, "ca_file": "node.pem"}


def _start_node(*flags: str) -> str:
    command = sys.executable, "-m", "embank", "serve", *flags
    node = servers.start(*command, stdout=subprocess.PIPE)
    assert node.stdout is not None
    return node.stdout.readline().split()[-1]


def _start_nodes(count: int, log: bool, settings: str) -> str:
    """Gives a node's address."""
    lines = [settings]
    with contextlib.ExitStack() as stack:
        for number in range(count):
            lines += ["[[node]]", f'name = "n{number}"', *[f'data_dir = "n{number}"'] * log]
            for key in ("listen", "peer") if count > 1 else ("listen",):
                lines.append(f'{key} = "{servers.reserved_address(stack)}"')
        Path("nodes.toml").write_text("\n".join(lines))
        return [_start_node("nodes.toml", "--node", f"n{number}") for number in range(count)][-1]


def connect(address: str, over: str, **options: Any) -> embank.Store:
    transport = "auto" if over == "shared memory" else "tcp"
    store = embank.connect(address, transport=transport, **options)
    if store.transport != over:
        raise ConnectionError(f"the client uses {store.transport}, not {over}")
    return store


def _contender(store: embank.Store, workload: Workload, is_filled: bool) -> Contender:
    if workload.kind == "layers":
        from peers.embank_layers import EmbankLayers  # Only these need PyTorch.

        return EmbankLayers(store, workload)
    if not is_filled:
        fill(store, workload)
    return (EmbankStep if workload.trains else EmbankLookup)(store, workload)


def start(
    workload: Workload,
    over: str | None = None,
    nodes: int = 1,
    log: bool = False,
    settings: str = "",
    address: str | None = None,
) -> Contender:
    """It is embedded, or starts `nodes` and talks to them `over` "shared memory", "tcp" or "tls".

    `settings` go into the configuration file. With an `address`, it joins a node that is filled.
    """
    is_filled = address is not None
    if over is None:
        Path("store.toml").write_text(settings)
        store = embank.open("data" if log else None, config="store.toml")
    else:
        secure, options = _secure_node() if over == "tls" else ("", {})
        address = address or _start_nodes(nodes, log, settings + secure)
        store = connect(address, over, **options)
    contender = _contender(store, workload, is_filled)
    contender.version, contender.address = f"embank {embank.__version__}", address
    if log:
        contender.logging_store = store
        os.sync()  # Otherwise the kernel would write the initial rows during the rounds.
    return contender
