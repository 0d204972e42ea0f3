"""Measures embank on CUDA tensors beside PyTorch and a device copy, in one run.

Every row is stored beforehand, nothing is pooled, and ids and gradients are already on the GPU.
Without embank it measures the other two. At the default sizes, Adam takes some 55 GB of the GPU.
"""

import argparse
import contextlib
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

EXPONENT = 1.05
# Small enough that ids with thousands of duplicates leave the rows finite.
LEARNING_RATE = 1e-3
FILL_ROWS = 1 << 17
WORK = {"lookup": None, "lookup and SGD": "sgd", "lookup and Adam": "adam"}
PEER, COPY = "torch.nn.Embedding", "device copy"

Batch = dict[str, torch.Tensor]  # The ids of each table.


class Workload(NamedTuple):
    rows: int
    dim: int
    rule: str | None  # None for lookups alone.
    gradients: dict[str, torch.Tensor]  # By the table's name.
    device: torch.device


class Contender(NamedTuple):
    read: Callable[[Batch], object]  # A lookup, whose rows have seen every update so far.
    train: Callable[[Batch], object] | None = None  # A lookup and an update, if it has one.


def device_copy(workload: Workload) -> Contender:
    """Copies the bytes that a lookup writes, in one call."""
    source = torch.stack(list(workload.gradients.values()))
    target = torch.empty_like(source)
    return Contender(lambda batch: target.copy_(source))


def on_layers(
    layers: Sequence[torch.nn.Module], optimizer: torch.optim.Optimizer, workload: Workload
) -> Contender:
    """A layer for each table, of torch.nn or of embank.torch."""
    gradients = list(workload.gradients.values())

    def forward(batch: Batch) -> list[torch.Tensor]:
        return [layer(ids) for layer, ids in zip(layers, batch.values(), strict=True)]

    def train(batch: Batch) -> None:
        torch.autograd.backward(forward(batch), gradients)
        optimizer.step()
        optimizer.zero_grad()

    return Contender(torch.no_grad()(forward), train)


def on_torch(workload: Workload) -> Contender:
    layers = [
        torch.nn.Embedding(workload.rows, workload.dim, sparse=True, device=workload.device)
        for _ in workload.gradients
    ]
    rule = torch.optim.SparseAdam if workload.rule == "adam" else torch.optim.SGD
    return on_layers(layers, rule([layer.weight for layer in layers], lr=LEARNING_RATE), workload)


def on_embank(workload: Workload, stack: contextlib.ExitStack) -> dict[str, Contender]:
    """Both use the same tables, so that all contenders fit on the GPU together."""
    import embank
    import embank.torch

    store = stack.enter_context(embank.open(timeout=300))
    rule = (embank.Adam if workload.rule == "adam" else embank.SGD)(lr=LEARNING_RATE)
    layers = [
        embank.torch.Embedding(store, name, workload.dim, optimizer=rule, device=workload.device)
        for name in workload.gradients
    ]
    for layer in layers:
        for ids in torch.arange(workload.rows, device=workload.device).split(FILL_ROWS):  # type: ignore[no-untyped-call]
            layer.table.push(ids, torch.zeros(len(ids), workload.dim, device=workload.device))
        if len(layer.table) != workload.rows:
            sys.exit(f"{layer.table.name} holds {len(layer.table)} of {workload.rows} rows")

    def pull_and_push(batch: Batch) -> None:
        store.pull(batch)
        store.push({name: (ids, workload.gradients[name]) for name, ids in batch.items()})

    return {
        "store": Contender(store.pull, pull_and_push),
        "embank.torch": on_layers(layers, embank.torch.Optimizer(layers), workload),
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


def draw_batch(workload: Workload) -> Batch:
    tables = workload.gradients.items()
    return {name: draw_ids(len(grads), workload.rows, workload.device) for name, grads in tables}


def timed_round(contender: Contender, batches: list[Batch], trains: bool) -> float:
    """Milliseconds for each batch. The clock stops once a pull has seen the last push."""
    probe = {name: ids[:1] for name, ids in batches[-1].items()}
    train = contender.train if trains else None
    run = train or contender.read
    torch.cuda.synchronize()
    start = time.perf_counter()
    for batch in batches:
        run(batch)
    if train:
        contender.read(probe)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / len(batches)


def measure(
    workload: Workload, with_embank: bool, options: argparse.Namespace
) -> dict[str, list[float]]:
    """The contenders take turns, each on fresh batches. The first round warms up."""
    with contextlib.ExitStack() as stack:
        contenders: dict[str, Contender] = {PEER: on_torch(workload), COPY: device_copy(workload)}
        if with_embank:
            contenders |= on_embank(workload, stack)
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(1 + options.rounds):
            for name, contender in contenders.items():
                batches = [draw_batch(workload) for _ in range(options.batches)]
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


def main(arguments: Sequence[str] | None = None) -> None:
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
    options = parser.parse_args(arguments)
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
    shape = options.ids, options.dim
    gradients = {f"table {n}": torch.randn(shape, device=device) for n in range(options.tables)}
    print(f"{'':35}  median ms  {'range':>20}  speed vs torch  time vs copy")
    for work, rule in WORK.items():
        workload = Workload(options.rows, options.dim, rule, gradients, device)
        report(work, measure(workload, with_embank, options))
        torch.cuda.empty_cache()  # What torch keeps for itself, embank cannot have.


if __name__ == "__main__":
    main()
