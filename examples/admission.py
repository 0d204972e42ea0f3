"""Shows what `admit_after` costs and saves: rows kept against held-out log loss, on click logs.

It trains the DLRM for one pass over a Criteo-format file, and holds out the last fifth.
"""

import argparse
import statistics
import sys
from pathlib import Path

import numpy as np
import torch

import embank
from dlrm import criteo
from dlrm.model import ADAGRAD, DLRM, embeddings_in

DIM, BATCH = 16, 32


def train_and_score(
    training: criteo.Batch, held_out: criteo.Batch, admit_after: int, seed: int
) -> tuple[int, int, float]:
    """The rows, the ids that are still pending, and the log loss."""
    with embank.open() as store:
        model = DLRM(embeddings_in(store, DIM, admit_after), DIM)
        optimizer = torch.optim.Adagrad(model.parameters(), lr=ADAGRAD.lr)
        order = np.random.default_rng(seed).permutation(len(training.labels))
        for first in range(0, len(order), BATCH):
            lines = order[first : first + BATCH]
            batch = criteo.Batch._make(column[lines] for column in training)
            loss = model.total_loss(batch) / len(lines)
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            score = float(model.total_loss(held_out)) / len(held_out.labels)
        tables = store.status()["tables"].values()
        return sum(t["rows"] for t in tables), sum(t["pending"] for t in tables), score


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="click logs; the first million lines are read")
    parser.add_argument("--admit-after", type=int, nargs="+", default=[1, 2, 3, 5, 10, 30, 100])
    parser.add_argument("--runs", type=int, default=5, help="each in another order; default: 5")
    arguments = parser.parse_args()
    if min(arguments.runs, *arguments.admit_after) < 1:
        parser.error("--admit-after and --runs must be at least 1")
    try:
        lines = next(criteo.batches([arguments.file], 1_000_000))
        if (cut := len(lines) * 4 // 5) == 0:
            sys.exit(f"{arguments.file}: it needs at least two examples")
        training, held_out = criteo.parse(lines[:cut]), criteo.parse(lines[cut:])
    except criteo.BadFileError as error:
        sys.exit(str(error))

    torch.set_num_threads(1)
    rate = np.clip(training.labels.mean(), 1e-6, 1 - 1e-6)
    guess = -np.log(np.where(held_out.labels == 1, rate, 1 - rate)).mean()
    print(f"Always guessing the click rate gives a log loss of {guess:.4f}.")
    print(f"{'admit_after':>11}{'rows':>9}{'pending':>9}{'log loss':>10}  lowest and highest")
    for count in arguments.admit_after:
        runs = [train_and_score(training, held_out, count, seed) for seed in range(arguments.runs)]
        rows, pending, _ = runs[0]
        losses = [run[2] for run in runs]
        figures = f"{statistics.mean(losses):>10.4f}  {min(losses):.4f} {max(losses):.4f}"
        print(f"{count:>11}{rows:>9}{pending:>9}{figures}", flush=True)


if __name__ == "__main__":
    main()
