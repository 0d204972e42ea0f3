"""Measures embank beside PyTorch, in one run. docs/performance.md has the method."""

import argparse
import contextlib
import ctypes
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

# PyTorch at its best: large tensors on huge pages. It reads this when it loads.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

import numpy as np
import torch

import embank
import workloads
from contenders import Contender, EmbankLookup, EmbankStep, TorchLookup, TorchStep
from workloads import DIM, Ids, random_matrix

PEER = "PyTorch"


def keep_freed_memory() -> None:
    """Spares PyTorch the page faults of its temporaries, as a tuned allocator would."""
    trim_threshold, mmap_threshold = -1, -3
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, 1 << 30)
    libc.mallopt(mmap_threshold, 32 << 20)


@contextlib.contextmanager
def served_store(*flags: str, **options: Any) -> Iterator[embank.Store]:
    command = [sys.executable, "-m", "embank", "serve", *flags, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as node:
        try:
            assert node.stdout is not None
            with embank.connect(node.stdout.readline().split()[-1], **options) as store:
                yield store
        finally:
            node.terminate()


@contextlib.contextmanager
def guarded_store() -> Iterator[embank.Store]:
    """With a token and TLS."""
    with tempfile.TemporaryDirectory() as name:
        folder, token = Path(name), secrets.token_hex()
        making = (
            "openssl req -x509 -newkey rsa:2048 -nodes -out node.pem -keyout node.key"
            " -subj /CN=node -addext subjectAltName=IP:127.0.0.1"
        )
        subprocess.run(making.split(), cwd=folder, check=True, capture_output=True)
        (folder / "token").write_text(token)
        (config := folder / "node.toml").write_text(
            '[cluster]\ntoken_file = "token"\n[tls]\ncert_file = "node.pem"\nkey_file = "node.key"'
        )
        with served_store(str(config), token=token, ca_file=folder / "node.pem") as store:
            yield store


def timed_round(contender: Contender, batches: list[Ids], probe: Ids) -> float:
    """Milliseconds for each batch. The clock stops only when a pull has seen the last push."""
    time.sleep(0.05)  # Lets the previous contender's threads stop spinning.
    contender.read(probe)
    start = time.perf_counter()
    for batch in batches:
        contender.run(batch)
    contender.read(probe)
    return (time.perf_counter() - start) * 1e3 / len(batches)


def check_same_rows(contenders: dict[str, Contender], batch: Ids) -> None:
    first, *others = contenders
    expected = contenders[first].read(batch)
    for name in others:
        # Adagrad's first step is lr * sign(g), so a sum that rounds across 0 moves a number far.
        close = np.isclose(contenders[name].read(batch), expected, rtol=0, atol=1e-5)
        if close.mean() < 0.9999:
            sys.exit(f"{name} and {first} computed different rows")


def compare(
    title: str,
    contenders: dict[str, Contender],
    take: Callable[[int], list[Ids]],
    per_round: int,
    rounds: int,
) -> None:
    """Runs the contenders in turn on the same fresh batches, so that all meet the same noise."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        batches = take(per_round)
        probe = np.ascontiguousarray(batches[-1][..., :64])
        for name, contender in contenders.items():
            times[name].append(timed_round(contender, batches, probe))
    check_same_rows(contenders, batches[-1])

    measured = {name: values[1:] for name, values in times.items()}  # The first round warms up.
    medians = {name: statistics.median(values) for name, values in measured.items()}
    best_peer = min(median for name, median in medians.items() if name.startswith(PEER))
    print(f"\n{title:<24}{'median ms':>10}{'fastest':>10}{'slowest':>10}  speed against {PEER}")
    for name, values in measured.items():
        figures = "".join(f"{ms:>10.4g}" for ms in (medians[name], min(values), max(values)))
        print(f"  {name:<22}{figures}  {best_peer / medians[name]:.2f}x", flush=True)


def peer_threads() -> dict[str, int]:
    return {f"{PEER}, threads={n}": n for n in sorted({1, len(os.sched_getaffinity(0))})}


def run_step(stores: dict[str, embank.Store], rounds: int) -> None:
    rows = [random_matrix(workloads.TABLE_ROWS, DIM, seed=i) for i in range(workloads.TABLES)]
    grads = random_matrix(workloads.TABLES, workloads.BATCH, DIM, seed=100)
    contenders: dict[str, Contender] = {
        **{name: TorchStep(rows, grads, threads) for name, threads in peer_threads().items()},
        **{name: EmbankStep(store, rows, grads) for name, store in stores.items()},
    }
    compare("step", contenders, workloads.StepBatches().take, 20, rounds)


def run_lookup(stores: dict[str, embank.Store], rounds: int) -> None:
    rows = random_matrix(workloads.LOOKUP_ROWS, DIM, seed=0)
    contenders: dict[str, Contender] = {
        **{name: TorchLookup(rows, threads) for name, threads in peer_threads().items()},
        **{name: EmbankLookup(store, rows) for name, store in stores.items()},
    }
    for width, per_round in ((16_384, 100), (16, 2000)):
        take = workloads.LookupBatches(width).take
        compare(f"lookup of {width:,}", contenders, take, per_round, rounds)


def main() -> None:
    runners = {"step": run_step, "lookup": run_lookup}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(runners), help="one workload; default: both")
    parser.add_argument("--rounds", type=int, default=9, help="timed rounds; default: 9")
    parser.add_argument("--tls", action="store_true", help="also a node with a token and TLS")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    keep_freed_memory()
    torch.sparse.check_sparse_tensor_invariants.disable()  # type: ignore[no-untyped-call]
    cores = len(os.sched_getaffinity(0))
    print(f"embank {embank.__version__}, PyTorch {torch.__version__}, {cores} cores")
    for name in [arguments.only] if arguments.only else runners:
        with contextlib.ExitStack() as stack:
            stores = {
                "embank, embedded": stack.enter_context(embank.open()),
                "embank, TCP": stack.enter_context(served_store()),
            }
            if arguments.tls:
                stores["embank, TLS"] = stack.enter_context(guarded_store())
            runners[name](stores, arguments.rounds)


if __name__ == "__main__":
    main()
