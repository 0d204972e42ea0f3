"""Measures a training step of TorchRec's EmbeddingBagCollection: converted, plain and fused.

A step is a forward pass, a backward pass and an update, on one thread of PyTorch. The store is
embedded. It needs `scripts/setup bench`, and goes on in the environment that has TorchRec.
"""

import argparse
import importlib.util
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import embank
import embank.torch
from contenders import FBGEMM_PYTHON
from embank._bench import positive
from processes import PACKAGES
from standalone import report

LR = 0.01
EXPONENT = 1.05
BATCHES = 10  # In each round.
RULES = {"SGD": torch.optim.SGD, "Adagrad": torch.optim.Adagrad}

Step = Callable[[Any], None]


def draw_batch(options: argparse.Namespace, bag: int, random: np.random.Generator) -> Any:
    """Bags of `bag` ids, by a power law."""
    from torchrec import KeyedJaggedTensor

    bags = options.tables * options.batch
    ids = torch.from_numpy((random.zipf(EXPONENT, bags * bag) - 1) % options.rows)
    keys = [f"t{number}" for number in range(options.tables)]
    return KeyedJaggedTensor(keys, ids, lengths=torch.full((bags,), bag, dtype=torch.int32))


def contenders(options: argparse.Namespace, rule: Any, store: embank.Store) -> dict[str, Step]:
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

    names = [f"t{number}" for number in range(options.tables)]
    tables = [EmbeddingBagConfig(options.rows, options.dim, n, feature_names=[n]) for n in names]
    gradient = torch.randn(options.batch, options.tables * options.dim)

    def step_of(model: Any, optimizer: torch.optim.Optimizer | None) -> Step:
        def step(batch: Any) -> None:
            model(batch).values().backward(gradient)
            if optimizer is not None:
                optimizer.step()
                optimizer.zero_grad()

        return step

    ours = embank.torch.convert(EmbeddingBagCollection(tables), store)
    plain = EmbeddingBagCollection(tables)
    for layer in plain.embedding_bags.values():
        layer.sparse = True  # With its default of dense gradients, a step writes every row.
    return {
        "converted": step_of(ours, rule(ours.parameters(), lr=LR)),
        "plain": step_of(plain, rule(plain.parameters(), lr=LR)),
        "fused": step_of(FusedEmbeddingBagCollection(tables, rule, {"lr": LR}), None),
    }


def measure(options: argparse.Namespace, rule: Any, bag: int) -> dict[str, list[float]]:
    """Milliseconds for a step. The contenders take turns, and the first round warms up."""
    random = np.random.default_rng(0)
    with embank.open(timeout=300) as store:
        steps = contenders(options, rule, store)
        times: dict[str, list[float]] = {name: [] for name in steps}
        for _ in range(1 + options.rounds):
            for name, step in steps.items():
                batches = [draw_batch(options, bag, random) for _ in range(BATCHES)]
                start = time.perf_counter()
                for batch in batches:
                    step(batch)
                if name == "converted":
                    store.status()  # It queues behind the last update on every shard.
                times[name].append((time.perf_counter() - start) * 1e3 / BATCHES)
    return {name: rounds[1:] for name, rounds in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in {
        "tables": 26,
        "rows": 100_000,
        "dim": 64,
        "batch": 2048,
        "rounds": 7,
    }.items():
        parser.add_argument(f"--{flag}", type=positive, default=default, help=f"default: {default}")
    options = parser.parse_args()
    if importlib.util.find_spec("torchrec") is None:
        if sys.executable == FBGEMM_PYTHON:
            sys.exit("This benchmark needs TorchRec: run scripts/setup bench.")
        paths = [os.path.dirname(os.path.abspath(__file__)), PACKAGES]
        script = f"import sys; sys.path += {paths!r}; import torchrec_step; torchrec_step.main()"
        os.execv(FBGEMM_PYTHON, [FBGEMM_PYTHON, "-c", script, *sys.argv[1:]])
    torch.set_num_threads(1)
    print(
        f"embank {embank.__version__}, PyTorch {torch.__version__}; {options.tables} tables of "
        f"{options.rows:,} rows, dim {options.dim}; {options.batch:,} examples in a batch"
    )
    for name, rule in RULES.items():
        for bag in 1, 10:
            print(f"\n{name}, bags of {bag}")
            times = measure(options, rule, bag)
            medians = {who: statistics.median(rounds) for who, rounds in times.items()}
            for who, rounds in times.items():
                report(f"{who} ({min(rounds):.3g} to {max(rounds):.3g} ms)", medians[who], "ms")
            for who in "plain", "fused":
                report(f"embank's speed against {who}", medians[who] / medians["converted"], "")


if __name__ == "__main__":
    main()
