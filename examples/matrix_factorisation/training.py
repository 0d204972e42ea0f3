"""An ordinary PyTorch loop. Nothing here knows where the rows live."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from tqdm import tqdm

from matrix_factorisation.model import MatrixFactorisation
from matrix_factorisation.ratings import Ratings

BATCH_SIZE = 1024
HOLD_OUT_EVERY = 10
LEARNING_RATE = 0.1
INITIAL_ACCUMULATOR = 0.1


class Examples(NamedTuple):
    users: torch.Tensor
    items: torch.Tensor
    ratings: torch.Tensor

    def take(self, which: torch.Tensor) -> "Examples":
        return Examples(*(column[which] for column in self))


class Plan(NamedTuple):
    """What every trainer must agree on."""

    examples: Examples
    epochs: int
    seed: int

    @property
    def mean(self) -> float:
        return float(self.examples.ratings.double().mean())


def split(ratings: Ratings) -> tuple[Examples, Examples]:
    """The examples to train on, and those held out: every tenth."""
    examples = Examples(*map(torch.from_numpy, (ratings.users, ratings.items, ratings.values)))
    held_out = torch.arange(len(ratings)) % HOLD_OUT_EVERY == HOLD_OUT_EVERY - 1
    return examples.take(~held_out), examples.take(held_out)


def train(
    model: MatrixFactorisation,
    plan: Plan,
    label: str | None,
    rank: int = 0,
    ranks: int = 1,
) -> None:
    """Each rank takes its share of every batch. With a label, it shows its progress."""
    examples, epochs, seed = plan
    optimizer = torch.optim.Adagrad(
        model.parameters(), lr=LEARNING_RATE, initial_accumulator_value=INITIAL_ACCUMULATOR
    )
    count = len(examples.ratings)
    generator = torch.Generator().manual_seed(seed)
    steps = epochs * math.ceil(count / BATCH_SIZE)
    with tqdm(total=steps, desc=label, unit="step", disable=label is None) as progress:
        for _ in range(epochs):
            for batch in torch.split(torch.randperm(count, generator=generator), BATCH_SIZE):
                share = examples.take(batch[rank::ranks])
                optimizer.zero_grad()
                model.loss(*share).backward()  # type: ignore[no-untyped-call]
                optimizer.step()
                progress.update()


def rmse(
    predict: Callable[[torch.Tensor, torch.Tensor], torch.Tensor | float], examples: Examples
) -> float:
    count = len(examples.ratings)
    squared_error = 0.0
    with torch.no_grad():
        for batch in torch.split(torch.arange(count), 64 * BATCH_SIZE):
            users, items, ratings = examples.take(batch)
            squared_error += float((ratings - predict(users, items)).double().square().sum())
    return math.sqrt(squared_error / count)
