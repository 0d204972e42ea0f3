"""A loop with a dense optimizer and `embank.torch.Optimizer` makes one update, bit for bit.

Its rows are compared with those of `store.push`, given the gradient that reaches each layer,
summed by id.
"""

import itertools

import pytest
import torch
from torch import nn

import embank
from embank.torch import Embedding, EmbeddingBag, Optimizer

ROWS, DIM, MAX_NORM = 10, 4, 0.5
BATCHES = torch.randint(ROWS, (3, 16, 3), generator=torch.Generator().manual_seed(1))
CALLS = ["dense.step", "dense.zero_grad", "sparse.step", "sparse.zero_grad"]


def is_sound(order):
    """Each optimizer zeroes before the backward pass or after its own step."""
    place = order.index
    return all(
        not place("backward") < place(f"{each}.zero_grad") < place(f"{each}.step")
        and place("backward") < place(f"{each}.step")
        for each in ["dense", "sparse"]
    )


ORDERS = list(filter(is_sound, itertools.permutations(["backward", *CALLS])))


class Model(nn.Module):
    """Two layers read one table."""

    def __init__(self, store, name, **options):
        super().__init__()
        torch.manual_seed(0)
        options |= {"optimizer": embank.Adam(lr=0.1), "seed": 1}
        self.items = Embedding(store, name, DIM, **options)
        self.history = EmbeddingBag(store, name, DIM, **options)
        self.head = nn.Linear(DIM, 1)

    def forward(self, ids):
        return self.loss(self.items(ids[:, 0]), self.history(ids))

    def loss(self, items, history):
        return (self.head(items * history) - 1).square().sum()

    def bits(self):
        rows = self.items.table.retrieve(range(ROWS))
        arrays = [rows.rows, *rows.slots.values(), self.head.weight.detach().numpy()]
        return self.items.table.steps, [each.tobytes() for each in arrays]


def train(model, order, sparse_first, scaled, clipped):
    """Gives the factor by which each step's gradients were clipped."""
    sparse = Optimizer(model) if sparse_first else None
    optimizers = {"dense": torch.optim.Adam(model.parameters(), 0.01)}
    optimizers["sparse"] = sparse = sparse or Optimizer(model)
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    factors = []
    for ids in BATCHES:
        for call in order:
            name, _, method = call.partition(".")
            if method == "step":
                scaler.step(optimizers[name])
            elif method:
                optimizers[name].zero_grad()
            else:
                scaler.scale(model(ids)).backward()
                norm = torch.zeros(())
                if clipped:
                    for each in optimizers.values():
                        scaler.unscale_(each)
                    norm = sparse.clip_grad_norm_(MAX_NORM, model.parameters())
                factors.append(float((MAX_NORM / (norm + 1e-6)).clamp(max=1.0)))
        scaler.update()
    return factors


def summed(ids, gradients):
    distinct, numbers = ids.unique(return_inverse=True)
    return distinct, torch.zeros(len(distinct), DIM).index_add_(0, numbers, gradients)


def push_by_hand(model, factors):
    table, dense = model.items.table, torch.optim.Adam(model.head.parameters(), 0.01)
    for ids, factor in zip(BATCHES, factors, strict=True):
        with torch.no_grad():
            rows = model.items(ids[:, 0]), model.history(ids)
        dense.zero_grad()
        model.loss(*(each.requires_grad_() for each in rows)).backward()
        for each in model.head.parameters():
            each.grad *= factor
        of_each_id = (rows[1].grad * (1 / 3)).repeat_interleave(3, 0)
        lookups = [summed(ids[:, 0], rows[0].grad), summed(ids.flatten(), of_each_id)]
        table.store.push({table.name: [(own, sums * factor) for own, sums in lookups]})
        dense.step()


@pytest.mark.parametrize("clipped", [False, True])
@pytest.mark.parametrize("scaled", [False, True])
def test_every_order_gives_the_bits_of_one_push(store, scaled, clipped):
    assert len(ORDERS) == 16
    expected = None
    for number, order in enumerate(ORDERS):
        options = {"vocabulary_size": ROWS} if number % 3 else {}
        model = Model(store, f"order{number}", **options)
        version = store.version
        factors = train(model, order, number % 2, scaled, clipped)
        assert store.version == version + len(BATCHES)
        assert (max(factors) < 1) == clipped
        if expected is None:
            push_by_hand(expected := Model(store, "expected"), factors)
        assert model.bits() == expected.bits(), order
