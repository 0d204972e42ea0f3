"""Measures embank on CUDA tensors beside PyTorch and a device copy, in one run.

Every row is stored beforehand, nothing is pooled, and ids and gradients are already on the GPU.
Without embank it measures the other two. At the default sizes, Adam takes some 55 GB of the GPU.
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import torch

if TYPE_CHECKING:
    import embank

EXPONENT = 1.05
# Small enough that ids with thousands of duplicates leave the rows finite.
LEARNING_RATE = 1e-3
FILL_ROWS = 1 << 17
WORK = {"lookup": None, "lookup and SGD": "sgd", "lookup and Adam": "adam"}
PEER, COPY = "torch.nn.Embedding", "device copy"

Batch = Sequence[torch.Tensor]  # The ids of each table.


@dataclass(frozen=True)
class Workload:
    rows: int
    dim: int
    rule: str | None  # None for lookups alone.
    gradients: list[torch.Tensor]  # One for each table.

    @property
    def device(self) -> torch.device:
        return self.gradients[0].device

    @property
    def names(self) -> list[str]:
        return [f"table {number}" for number in range(len(self.gradients))]


class Contender(Protocol):
    def run(self, batch: Batch) -> None: ...

    def read(self, batch: Batch) -> Sequence[torch.Tensor]:
        """Rows that have seen every update so far."""


class DeviceCopy:
    """Copies the bytes that a lookup writes, in one call."""

    def __init__(self, workload: Workload) -> None:
        self.source = torch.stack(workload.gradients)
        self.target = torch.empty_like(self.source)

    def run(self, batch: Batch) -> None:
        self.target.copy_(self.source)

    def read(self, batch: Batch) -> Sequence[torch.Tensor]:
        return []


class Layers:
    """A layer for each table, of torch.nn or of embank.torch."""

    def __init__(
        self,
        layers: Sequence[torch.nn.Module],
        optimizer: torch.optim.Optimizer | None,
        workload: Workload,
    ) -> None:
        self.layers, self.optimizer, self.gradients = layers, optimizer, workload.gradients

    def run(self, batch: Batch) -> None:
        if self.optimizer is None:
            self.read(batch)
            return
        torch.autograd.backward(self._forward(batch), self.gradients)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def read(self, batch: Batch) -> Sequence[torch.Tensor]:
        with torch.no_grad():
            return self._forward(batch)

    def _forward(self, batch: Batch) -> list[torch.Tensor]:
        return [layer(ids) for layer, ids in zip(self.layers, batch, strict=True)]


class StoreCalls:
    """One pull and one push for all tables."""

    def __init__(self, store: embank.Store, workload: Workload) -> None:
        self.store, self.names, self.gradients = store, workload.names, workload.gradients
        self.trains = workload.rule is not None

    def run(self, batch: Batch) -> None:
        self.read(batch)
        if self.trains:
            pairs = zip(batch, self.gradients, strict=True)
            self.store.push(dict(zip(self.names, pairs, strict=True)))

    def read(self, batch: Batch) -> Sequence[torch.Tensor]:
        return list(self.store.pull(dict(zip(self.names, batch, strict=True))).values())


def on_torch(workload: Workload) -> Layers:
    layers = [
        torch.nn.Embedding(workload.rows, workload.dim, sparse=True, device=workload.device)
        for _ in workload.names
    ]
    if workload.rule is None:
        return Layers(layers, None, workload)
    rule = torch.optim.SGD if workload.rule == "sgd" else torch.optim.SparseAdam
    return Layers(layers, rule([layer.weight for layer in layers], lr=LEARNING_RATE), workload)


def on_embank(workload: Workload, stack: contextlib.ExitStack) -> dict[str, Contender]:
    """Both use the same tables, so that all contenders fit on the GPU together."""
    import embank
    import embank.torch

    store = stack.enter_context(embank.open(timeout=300))
    rule = (embank.Adam if workload.rule == "adam" else embank.SGD)(lr=LEARNING_RATE)
    layers = [
        embank.torch.Embedding(store, name, workload.dim, optimizer=rule, device=workload.device)
        for name in workload.names
    ]
    for layer in layers:
        for ids in torch.arange(workload.rows, device=workload.device).split(FILL_ROWS):  # type: ignore[no-untyped-call]
            layer.table.push(ids, torch.zeros(len(ids), workload.dim, device=workload.device))
        if len(layer.table) != workload.rows:
            sys.exit(f"{layer.table.name} holds {len(layer.table)} of {workload.rows} rows")
    optimizer = None if workload.rule is None else embank.torch.Optimizer(layers)
    return {
        "store": StoreCalls(store, workload),
        "embank.torch": Layers(layers, optimizer, workload),
    }


def has_embank(device: torch.device) -> bool:
    try:
        import embank
    except ImportError as error:
        print(f"embank is left out: {error}")
        return False
    try:
        with embank.open() as store:
            store.create_table("probe", 1, device=str(device))
    except embank.Error as error:
        sys.exit(f"embank cannot use the GPU: {error}")
    return True


def draw_ids(count: int, rows: int, device: torch.device) -> torch.Tensor:
    """A power law: id 0 is the hottest."""
    g = 1 - EXPONENT
    uniform = torch.rand(count, dtype=torch.float64, device=device)
    ranks = ((uniform * (rows**g - 1) + 1) ** (1 / g)).long()
    ids: torch.Tensor = ranks.clamp(1, rows) - 1
    return ids


def timed_round(contender: Contender, batches: list[Batch], trains: bool) -> float:
    """Milliseconds for each batch. The clock stops once a pull has seen the last push."""
    probe = [ids[:1] for ids in batches[-1]]
    torch.cuda.synchronize()
    start = time.perf_counter()
    for batch in batches:
        contender.run(batch)
    if trains:
        contender.read(probe)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / len(batches)


def measure(
    workload: Workload, with_embank: bool, options: argparse.Namespace
) -> dict[str, list[float]]:
    """The contenders take turns, each on fresh batches. The first round warms up."""
    with contextlib.ExitStack() as stack:
        contenders: dict[str, Contender] = {PEER: on_torch(workload), COPY: DeviceCopy(workload)}
        if with_embank:
            contenders |= on_embank(workload, stack)
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(1 + options.rounds):
            for name, contender in contenders.items():
                batches: list[Batch] = [
                    [draw_ids(options.ids, workload.rows, workload.device) for _ in workload.names]
                    for _ in range(options.batches)
                ]
                times[name].append(timed_round(contender, batches, workload.rule is not None))
    return {name: rounds[1:] for name, rounds in times.items()}


def report(work: str, times: dict[str, list[float]]) -> None:
    medians = {name: statistics.median(rounds) for name, rounds in times.items()}
    for name, rounds in times.items():
        spread = f"{min(rounds):.3f} to {max(rounds):.3f}"
        ratios = f"{medians[PEER] / medians[name]:14.2f}  {medians[name] / medians[COPY]:12.2f}"
        print(f"{work:15}  {name:18}  {medians[name]:9.3f}  {spread:>20}  {ratios}", flush=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default, meaning in [
        ("--tables", 10, "tables"),
        ("--rows", 1_677_721, "rows in each table"),
        ("--dim", 128, "numbers in each row"),
        ("--ids", 104_857, "ids for each table in a batch"),
        ("--rounds", 9, "timed rounds"),
        ("--batches", 20, "batches in each round"),
    ]:
        parser.add_argument(flag, type=positive, default=default, help=f"{meaning} ({default:,})")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs CUDA, and PyTorch sees no GPU.")
    device = torch.device("cuda", torch.cuda.current_device())
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name(device)}, PyTorch {torch.__version__}")
    print(
        f"{options.tables} tables of {options.rows:,} rows, dim {options.dim}, float32; "
        f"{options.ids:,} ids for each in a batch, power law {EXPONENT}, no pooling; "
        f"{options.rounds} rounds of {options.batches} batches"
    )
    with_embank = has_embank(device)
    gradients = [
        torch.randn(options.ids, options.dim, device=device) for _ in range(options.tables)
    ]
    print(f"{'':35}  median ms  {'range':>20}  speed vs torch  time vs copy")
    for work, rule in WORK.items():
        workload = Workload(options.rows, options.dim, rule, gradients)
        report(work, measure(workload, with_embank, options))
        torch.cuda.empty_cache()  # What torch keeps for itself, embank cannot have.


if __name__ == "__main__":
    main()
