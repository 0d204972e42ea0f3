"""One model on embank's separate layers and on torch.nn, for the tests of the optimizer.

torch_twins.py has a model on a collection or on converted layers.
"""

import copy

import torch
from torch.testing import assert_close

import embank
from embank.torch import Embedding, EmbeddingBag, Optimizer

ROWS, DIM, LR = 10, 4, 0.1
ALL = torch.arange(ROWS)


class Model(torch.nn.Module):
    """Reads `items` through two layers, and `users` twice through one."""

    def __init__(self, users, items, history):
        super().__init__()
        self.users, self.items, self.history = users, items, history
        self.head = torch.nn.Linear(DIM, 1)

    def forward(self, ids):
        users = self.users(ids[:, 0]) + self.users(ids[:, 1])
        return (self.head(users * self.items(ids[:, 2]) + self.history(ids)) - 1).square().sum()


def on_embank(store):
    rule = embank.Adagrad(lr=LR, initial_accumulator=0.1)
    kinds = [(Embedding, "users"), (Embedding, "items"), (EmbeddingBag, "items")]
    torch.manual_seed(0)
    return Model(*(kind(store, name, DIM, optimizer=rule) for kind, name in kinds))


class Twins:
    """One model on embank and on torch.nn, from the same start."""

    def __init__(self, store):
        self.model = on_embank(store)
        self.sparse = Optimizer(self.model)
        users, items = (
            torch.nn.Embedding.from_pretrained(layer(ALL).detach(), freeze=False)
            for layer in (self.model.users, self.model.items)
        )
        self.twin = Model(users, items, torch.nn.EmbeddingBag(ROWS, DIM))
        self.twin.history.weight = items.weight
        self.twin.head = copy.deepcopy(self.model.head)
        self.reference = torch.optim.Adagrad(
            [users.weight, items.weight], lr=LR, initial_accumulator_value=0.1
        )
        self.sides = [(self.model, self.sparse), (self.twin, self.reference)]

    def train(self, step, steps=3):
        for model, optimizer in self.sides:
            for ids in batches(steps):
                step(model, optimizer, ids)

    def assert_same(self):
        assert_close(self.model.users(ALL), self.twin.users.weight)
        assert_close(self.model.items(ALL), self.twin.items.weight)


def batches(count):
    return torch.randint(ROWS, (count, 6, 3), generator=torch.Generator().manual_seed(1))


def plain_step(model, optimizer, ids):
    optimizer.zero_grad()
    model(ids).backward()
    optimizer.step()


def clip(model, optimizer, max_norm):
    if isinstance(optimizer, Optimizer):
        return optimizer.clip_grad_norm_(max_norm, model.parameters())
    return torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
